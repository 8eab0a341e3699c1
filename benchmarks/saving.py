"""How long a checkpoint holds up the full fine-tuning of a model. It holds the weights and AdamW's state."""

import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from _contest import command_line, peak_memory, print_table, run_rounds
from _models import SHAPES
from transformers import LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from looptrainer import LoopOptions, LoopTrainer
from looptrainer._checkpoint.manifest import checksum

WARM_UP, EVERY, SAVES = 3, 5, 3
CONTENDERS = {
    "Trainer": (Trainer, {}),
    "LoopTrainer": (LoopTrainer, {}),
    "background_save": (LoopTrainer, {"loop_options": LoopOptions(background_save=True)}),
}


class Clock(TrainerCallback):
    """Asks for the saves, after one stretch without any that shows what a step takes."""

    def __init__(self):
        self.begins, self.ends = [], []

    def on_step_begin(self, args, state, control, **kwargs):
        self.begins.append(time.perf_counter())

    def on_step_end(self, args, state, control, **kwargs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        control.should_save = (
            WARM_UP < state.global_step < state.max_steps and (state.global_step - WARM_UP) % EVERY == 0
        )


def measure(name, shape):
    torch.set_num_threads(max(torch.get_num_threads() - 1, 1))  # As with a GPU, training leaves a core free.
    kind, more = CONTENDERS[name]
    clock, steps = Clock(), WARM_UP + EVERY * (SAVES + 1)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(shape.vocab_size, (steps, 64))]
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory, so it is not used.
        args = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=1,
            save_strategy="no",
            save_total_limit=1,
            report_to=[],
            disable_tqdm=True,
        )
        kind(model=LlamaForCausalLM(shape), args=args, train_dataset=rows, callbacks=[clock], **more).train()
        started = time.perf_counter()
        for path in Path(folder).glob("checkpoint-*/*"):  # One checkpoint is left. Trainer itself takes no checksums.
            checksum(path)
        checksums = time.perf_counter() - started
    first = WARM_UP + EVERY - 1
    step = statistics.median(end - start for start, end in itertools.pairwise(clock.ends[WARM_UP - 1 : first + 1]))
    waits = [begin - end for end, begin in zip(clock.ends[first:], clock.begins[first + 1 :], strict=False)]
    return {
        "stall per save, s": sum(waits) / SAVES,
        "with slower steps, s": (clock.ends[-1] - clock.ends[first]) / SAVES - EVERY * step,
        "checksums alone, s": checksums,
        "peak memory, GB": peak_memory(),
    }


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--model", choices=SHAPES, default="135M")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, SHAPES[options.model])))
    else:
        print_table(run_rounds(CONTENDERS, options.rounds))
