"""One GRPO update on long prompts, by TRL's `GRPOTrainer` and by a `TrainingSession`. Generation is left out."""

import json
import statistics
import tempfile
from pathlib import Path

import torch
import transformers
import unpadding
from _contest import command_line, peak_memory, print_table, run_rounds

from looptrainer import LoopOptions, LoopTrainer, TrainingSession

WORKLOAD = unpadding.WORKLOADS["GRPO"]


def session_seconds(options):
    model, size = unpadding.build_model(options, WORKLOAD), WORKLOAD.batch_size * options.scale
    pairs = WORKLOAD.rows(unpadding.texts_for(options, model), size * WORKLOAD.accumulation)
    rows = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in pairs]
    settings = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size, "bf16": unpadding.CUDA}
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, lr_scheduler_type="constant", report_to=[], **settings)
        session, seconds = TrainingSession(LoopTrainer(model, args, loop_options=LoopOptions(unpad=True))), []
        old = session.forward(rows).logprobs  # Sampling would have given these.
        rows = [{**row, "old_logprobs": old[n], "advantages": n % 3 - 1} for n, row in enumerate(rows)]
        for _ in range(options.updates):
            began = unpadding.clock()
            session.forward_backward(rows, "ppo")
            session.optim_step()
            seconds.append(unpadding.clock() - began)
    return statistics.median(seconds)


def main():
    parser = command_line(__doc__, rounds=1)
    parser.add_argument("--data", type=Path, help="as for unpadding.py")
    parser.add_argument("--model", default="1B" if unpadding.CUDA else "135M")
    parser.add_argument("--updates", type=int, default=1, help="those that are timed")
    parser.set_defaults(scale=2 if unpadding.CUDA else 1, profile=False)
    options = parser.parse_args()
    if not options.only:
        print_table(run_rounds(["TRL", "session"], options.rounds))
        return
    is_trl = options.only == "TRL"
    seconds = unpadding.measure(options, "plain", WORKLOAD)["seconds"] if is_trl else session_seconds(options)
    memory = torch.cuda.max_memory_allocated() / 1e9 if unpadding.CUDA else peak_memory()
    print(json.dumps({"seconds": seconds, "peak GB": memory}))


if __name__ == "__main__":
    main()
