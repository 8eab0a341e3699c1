"""How long `train()` takes to get back to step 400 of an epoch, where Trainer's resume is exact too."""

import tempfile
import time

import torch
from _contest import run_benchmark
from transformers import Trainer, TrainerCallback, TrainingArguments

from looptrainer import LoopTrainer

STEP, BATCH = 400, 8
CONTENDERS = {"Trainer": Trainer, "LoopTrainer": LoopTrainer}


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return BATCH * STEP * 2

    def __getitem__(self, index):
        time.sleep(0.001)  # A real row takes a while to load.
        return {"x": torch.full((2048,), float(index % 7))}


class Stream(torch.utils.data.IterableDataset):
    position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

    def __iter__(self):
        while True:
            self.position += 1
            yield Rows()[self.position]


class FirstStep(TrainerCallback):
    at = None

    def on_step_end(self, args, state, control, **kwargs):
        self.at = self.at or time.perf_counter()


def resume(kind, data, workers):
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": BATCH, "dataloader_num_workers": workers, "report_to": []}
        for steps in (STEP, STEP + 1):
            args, first = TrainingArguments(folder, max_steps=steps, save_steps=STEP, **options), FirstStep()
            trainer = kind(model=Model(2048, 512), args=args, train_dataset=data(), callbacks=[first])
            began = time.perf_counter()
            trainer.train(resume_from_checkpoint=steps > STEP)
    return first.at - began


def measure(name):
    cases = {"dataset, s": (Rows, 0), "with 2 workers, s": (Rows, 2), "stream with state, s": (Stream, 0)}
    return {title: resume(CONTENDERS[name], *case) for title, case in cases.items()}


if __name__ == "__main__":
    run_benchmark(__doc__, list(CONTENDERS), measure)
