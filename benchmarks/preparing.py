"""Preparing instruction rows: TRL's `SFTTrainer`, a job's first start, and its second."""

import json
import multiprocessing
import os
import random
import string
import tempfile
import time
from pathlib import Path

from _contest import command_line, peak_memory, print_table, run_rounds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTENDERS = ["TRL", "TRL, on all cores", "first start", "second start"]


def write(folder, count):
    """The same rows for a job, and in the form that TRL takes."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 5))) for _ in range(2000)]
    with (folder / "alpaca.jsonl").open("w") as ours, (folder / "turns.jsonl").open("w") as theirs:
        for _ in range(count):
            instruction, output = (" ".join(rng.choices(words, k=rng.randint(10, most))) for most in (30, 80))
            print(json.dumps({"instruction": instruction, "input": "", "output": output}), file=ours)
            prompt, completion = {"role": "user", "content": instruction}, {"role": "assistant", "content": output}
            print(json.dumps({"prompt": [prompt], "completion": [completion]}), file=theirs)


def trl_seconds(folder, processes):
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    args = trl.SFTConfig(str(folder / "out"), use_cpu=True, bf16=False, report_to=[], dataset_num_proc=processes)
    trainer_class, began = trl.SFTTrainer, time.perf_counter()
    rows = datasets.load_dataset("json", data_files=str(folder / "turns.jsonl"), split="train")
    trainer_class(model, args, train_dataset=rows, processing_class=tokenizer)
    return time.perf_counter() - began


def job_seconds(folder):
    from looptrainer._utils.logging import OnceLogger
    from looptrainer.finetune import FinetuneConfig
    from looptrainer.finetune._base import PretrainedSource
    from looptrainer.finetune._data.prepared import PreparedData
    from looptrainer.finetune._folder import OutputFolder
    from looptrainer.finetune._progress import ProgressChannel

    config, channel = FinetuneConfig(model=MODEL, data=folder / "alpaca.jsonl"), ProgressChannel([])
    base, began = PretrainedSource(config, channel), time.perf_counter()
    circumstances = OutputFolder(folder / "out", config).circumstances()
    PreparedData(config, base, circumstances, folder, channel, OnceLogger(enabled=False)).datasets()
    return time.perf_counter() - began


def measure(name, folder):
    if name != "second start":  # That one finds the cache which the contender before it has filled.
        (folder / "latest").write_text(tempfile.mkdtemp(dir=folder))
    os.environ["HF_DATASETS_CACHE"] = (folder / "latest").read_text()
    processes = os.cpu_count() if name == "TRL, on all cores" else None
    seconds = trl_seconds(folder, processes) if name.startswith("TRL") else job_seconds(folder)
    return {"seconds": seconds, "peak GB of the main process": peak_memory()}


def main():
    parser = command_line(__doc__, rounds=1)
    parser.add_argument("--rows", type=int, default=100_000, help="default: %(default)s")
    parser.add_argument("--folder", type=Path, help="for the files (default: a temporary one)")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options.folder)))
        return
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        # In a process of its own: on Linux a child's peak memory starts at its parent's.
        (writer := multiprocessing.Process(target=write, args=(Path(folder), options.rows))).start()
        writer.join()
        print_table(run_rounds(CONTENDERS, options.rounds, "--folder", folder))


if __name__ == "__main__":
    main()
