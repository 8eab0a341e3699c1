"""What a loop adds to each update of a tiny model: its time less that of a bare torch loop on the same batches."""

import copy
import json
import statistics
import sys
import tempfile
import time

import torch
from _contest import command_line, print_table, run_rounds
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, default_data_collator

from looptrainer import LoopTrainer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH, WARM_UP = 2, 16, 20
# The layers, the hidden size, the accumulation and the updates.
WORKLOADS = {
    "1 layer": (1, 16, 1, 1500),
    "1 layer, accumulation 4": (1, 16, 4, 400),
    "8 layers": (8, 64, 1, 300),
    "8 layers, accumulation 4": (8, 64, 4, 100),
    "8 layers, accumulation 4, own loss": (8, 64, 4, 100),
}


class MinimalTrainer(Trainer):
    """Only the calls that subclasses and callbacks count on: no logging, no checks, nothing for a resume."""

    def train(self):
        batches, count = iter(self.get_train_dataloader()), self.args.gradient_accumulation_steps
        schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + step))
        parameters, self.current_gradient_accumulation_steps = list(self.model.parameters()), count
        self.state.max_steps = self.state.logging_steps = sys.maxsize

        def fire(*events):
            for event in events:
                getattr(self.callback_handler, event)(self.args, self.state, self.control)

        while (window := self.get_batch_samples(batches, count, self.args.device))[0]:
            for index, batch in enumerate(window[0]):
                fire("on_substep_end" if index else "on_step_begin")
                self.training_step(self.model, batch, window[1])
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            fire("on_pre_optimizer_step")
            self.optimizer.step()
            schedule.step()
            self.optimizer.zero_grad()
            self.state.global_step += 1
            fire("on_optimizer_step", "on_step_end")


TRAINERS = {"Trainer": Trainer, "LoopTrainer": LoopTrainer, "Trainer's methods alone": MinimalTrainer}


def with_own_loss(base):
    """The same loss, from an override, so that LoopTrainer traces it in every micro-batch."""

    class Own(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    return Own


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def bare_loop(model, rows, accumulation):
    """Yields after each update."""
    loader = torch.utils.data.DataLoader(rows, BATCH, shuffle=True, collate_fn=default_data_collator)
    optimizer, parameters = adamw(model), list(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(rows))
    for index, batch in enumerate(loader, 1):
        (model(**{key: value.to(DEVICE) for key, value in batch.items()}).loss / accumulation).backward()
        if index % accumulation == 0:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            yield


def clock():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return 1000 * time.perf_counter()


def measure(name, workload):
    torch.set_num_threads(1)  # A second thread adds only noise at this size.
    layers, hidden, accumulation, updates = WORKLOADS[workload]
    sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": layers}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=128, num_attention_heads=2, use_cache=False, **sizes)).to(DEVICE)
    tokens = torch.randint(128, ((WARM_UP + updates) * accumulation * BATCH, LENGTH))
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens]
    optimizer, bare, times = adamw(model), bare_loop(copy.deepcopy(model), rows, accumulation), []

    def run_bare_update(*_):
        """The machine's speed drifts by more than a loop adds, so the two loops alternate update by update."""
        began = clock()
        next(bare)
        times.append((began, clock()))

    optimizer.register_step_post_hook(run_bare_update)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=accumulation,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        kind = with_own_loss(TRAINERS[name]) if workload.endswith("own loss") else TRAINERS[name]
        kind(model, args, train_dataset=rows, optimizers=(optimizer, None)).train()
    intervals = list(zip(times[WARM_UP:], times[WARM_UP + 1 :], strict=False))
    overhead = statistics.median((began - before) - (ended - began) for (_, before), (began, ended) in intervals)
    bare_time = statistics.median(ended - began for began, ended in times[WARM_UP:])
    return {
        "overhead ms per update": overhead,
        "bare ms per update": bare_time,
        "overhead over bare": overhead / bare_time,
    }


def main():
    parser = command_line(__doc__, rounds=5)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options.workload[0])))
        return
    for workload in options.workload:
        print(f"\n{workload}, on {DEVICE}\n")
        print_table(run_rounds(TRAINERS, options.rounds, "--workload", workload))


if __name__ == "__main__":
    main()
