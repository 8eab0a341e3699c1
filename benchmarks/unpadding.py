"""Fine-tune with LoRA on the same rows under Trainer, the fastest alternatives and `LoopOptions(unpad=True)`."""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from _chart import draw
from _contest import command_line, median, peak_memory, print_table, run_rounds
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from looptrainer import LoopOptions, LoopTrainer, with_loop

CUDA = torch.cuda.is_available()
MODEL = "HuggingFaceTB/SmolLM2-1.7B" if CUDA else "HuggingFaceTB/SmolLM2-135M"
DATA = Path(__file__).parents[2] / "shared" / "data"
LONGEST, EQUAL_LENGTH, HELD_OUT = 512, 128, 4
# The file, the batch size and the accumulation.
WORKLOADS = {
    "instructions 4x4": ("instructions.jsonl", 4, 4),
    "gsm8k 2x4": ("gsm8k.jsonl", 2, 4),
    "gsm8k 8x1": ("gsm8k.jsonl", 8, 1),
    "equal rows 4x2": ("gsm8k.jsonl", 4, 2),
}
UNPAD = {"loop_options": LoopOptions(unpad=True)}
# The class, its arguments' class, and what is added to each.
CONTENDERS = {
    "Trainer": (Trainer, TrainingArguments, {}, {}),
    "TRL": (SFTTrainer, SFTConfig, {}, {}),
    "Trainer, batch_rebalance": (Trainer, TrainingArguments, {}, {"train_sampling_strategy": "batch_rebalance"}),
    "TRL, padding_free": (SFTTrainer, SFTConfig, {}, {"padding_free": True}),
    "unpad": (LoopTrainer, TrainingArguments, UNPAD, {}),
    "TRL, unpad": (with_loop(SFTTrainer), SFTConfig, UNPAD, {}),
}


def encoded(tokenizer, record):
    """Tokenize a record, with labels on the answer only."""
    if "question" in record:
        prompt, answer = f"Question: {record['question']}\nAnswer:", record["answer"]
    else:
        context = f"Input: {record['input']}\n" if record["input"] else ""
        prompt, answer = f"Instruction: {record['instruction']}\n{context}Answer:", record["output"]
    start, rest = tokenizer(prompt).input_ids, tokenizer(f" {answer}", add_special_tokens=False).input_ids
    rest.append(tokenizer.eos_token_id)
    return {"input_ids": (start + rest)[:LONGEST], "labels": ([-100] * len(start) + rest)[:LONGEST]}


def rows_of(options, tokenizer):
    """The rows to train on, and those held out."""
    name, size, accumulation = WORKLOADS[options.workload[0]]
    lines = (options.data / name).read_text(encoding="utf-8").splitlines()
    rows = [encoded(tokenizer, json.loads(line)) for line in lines]
    rows = [row for row in rows if row["labels"][-1] != -100]  # TRL would drop them.
    random.Random(0).shuffle(rows)
    if options.workload[0].startswith("equal"):  # Every token has a label too, so there is nothing to skip.
        cut = (row["input_ids"][:EQUAL_LENGTH] for row in rows if len(row["input_ids"]) >= EQUAL_LENGTH)
        rows = [{"input_ids": ids, "labels": ids} for ids in cut]
    held_out, rest = rows[:HELD_OUT], rows[HELD_OUT:]
    count = size * accumulation * options.updates
    return [rest[index % len(rest)] for index in range(count)], held_out


def clock():
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def floor(model, rows):
    """Seconds for the matrix products that these rows can't do without, at the device's best rate for them."""
    head = model.get_output_embeddings().weight
    weights = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
    body = [weight for weight in weights if weight is not head]
    tokens = sum(len(row["input_ids"]) for row in rows)
    labels = sum(label != -100 for row in rows for label in row["labels"][1:])
    # A frozen weight takes one product forward and one backward, and a trained one a third.
    work = sum(weight.numel() * tokens * (6 if weight.requires_grad else 4) for weight in body)
    weight = max(body, key=torch.numel).detach()

    def rate(inputs):
        began = clock()
        for _ in range(4):
            inputs @ weight.T
        return 8 * len(inputs) * weight.numel() / (clock() - began)

    trials = (torch.randn(count, weight.shape[1]).to(weight) for count in (256, 1024, 4096))
    return (work + 4 * head.numel() * labels) / max(statistics.median(map(rate, [each] * 7)) for each in trials)


def measure(options):
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    rows, held_out = rows_of(options, tokenizer)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16 if CUDA else torch.float32)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    kind, arguments, parts, settings = CONTENDERS[options.only]
    _, size, accumulation = WORKLOADS[options.workload[0]]
    if arguments is SFTConfig:
        parts, settings = {**parts, "processing_class": tokenizer}, {**settings, "max_length": None}
    else:
        parts = {**parts, "data_collator": DataCollatorForSeq2Seq(tokenizer)}
    with tempfile.TemporaryDirectory() as folder:
        args = arguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=accumulation,
            learning_rate=5e-4,
            bf16=CUDA,
            use_cpu=not CUDA,
            activation_checkpointing=False,  # TRL's default would slow it down.
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **settings,
        )
        trainer = kind(model=model, args=args, train_dataset=Dataset.from_list(rows), **parts)
        loaded = (torch.cuda.memory_allocated() if CUDA else psutil.Process().memory_info().rss) / 1e9
        began = clock()
        trainer.train()
        seconds = clock() - began
    peak = torch.cuda.max_memory_allocated() / 1e9 if CUDA else peak_memory()
    with torch.no_grad():
        loss = model.eval()(**DataCollatorForSeq2Seq(tokenizer)(held_out).to(args.device)).loss.item()
    return {"seconds": seconds, "GB above the model": peak - loaded, "final loss": loss, "floor": floor(model, rows)}


def main():
    parser = command_line(__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of instructions.jsonl and gsm8k.jsonl")
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--updates", type=int, default=40 if CUDA else 2, help="default: %(default)s")
    parser.add_argument("--without", nargs="+", default=[], choices=CONTENDERS.keys() - {"Trainer", "unpad"})
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the speeds")
    options = parser.parse_args()
    if missing := {WORKLOADS[name][0] for name in options.workload} - {path.name for path in options.data.glob("*")}:
        sys.exit(
            f"{options.data} has no {' or '.join(sorted(missing))}. docs/benchmarks.md says where to get the data."
        )
    if options.only:
        print(json.dumps(measure(options)))
        return
    device = f"{torch.cuda.get_device_name()}, bf16" if CUDA else f"{torch.get_num_threads()} CPU cores, fp32"
    results, contenders = {}, [name for name in CONTENDERS if name not in options.without]
    for workload in options.workload:
        results[workload] = runs = run_rounds(contenders, options.rounds, "--workload", workload)
        least = statistics.median([run.pop("floor") for each in runs.values() for run in each])
        print(f"\n{workload}, {options.model}, {device}\n")
        print_table(runs, digits=3)
        print(f"\nThe floor is {least:.1f} s, {least / median(runs['unpad'], 'seconds'):.0%} of unpad's time.")
        if options.chart:
            draw(results, f"{options.model.split('/')[-1]} with LoRA, on {device}", options.chart)


if __name__ == "__main__":
    main()
