"""Time `trainer.check()` against training steps of the same trainer, on instructions with LoRA."""

import json
import tempfile

import torch
import transformers
import unpadding
from _contest import command_line, peak_memory, print_table, run_rounds

STEPS = 3


def measure(options, contender):
    workload = unpadding.Workload(unpadding.data.instructions, 2, options.accumulation)
    with tempfile.TemporaryDirectory() as folder:
        trainer, _ = unpadding.build_trainer(options, "loop", workload, folder, warms_up=False)
        trainer.remove_callback(transformers.PrinterCallback)
        began = unpadding.clock()
        result = trainer.check() if contender == "check" else trainer.train()
        seconds = (unpadding.clock() - began) / (1 if contender == "check" else STEPS)
    assert contender != "check" or not result.not_checked, result
    memory = torch.cuda.max_memory_allocated() / 1e9 if unpadding.CUDA else peak_memory()
    return {"seconds": seconds, "peak GB": memory}


def main():
    parser = command_line(__doc__, rounds=1)
    parser.add_argument("--accumulation", type=int, default=2)
    parser.set_defaults(model="1B" if unpadding.CUDA else "135M", data=None, scale=1, updates=STEPS - 1, profile=False)
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options, options.only)))
    else:
        print_table(run_rounds(["one step", "check"], options.rounds))


if __name__ == "__main__":
    main()
