"""Fine-tune SmolLM2-135M with LoRA. This is an ordinary Trainer script, except for the class name.

By default it learns to write the docstring for a signature from Python's standard library.
With --data it learns from a JSON Lines file whose rows have instruction, input and output.
"""

import argparse
import ast
import json
import random
import sys
import sysconfig
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, TrainingArguments, set_seed

from looptrainer import LoopTrainer

MAX_TOKENS = 128
HELD_OUT = 32


def standard_library_pairs():
    """Function signatures, each with the first paragraph of its docstring."""
    pairs = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_") and ast.get_docstring(node):
                prompt = f"Function: {path.stem}.{node.name}({ast.unparse(node.args)})\nDocstring:"
                pairs[prompt] = " " + " ".join(ast.get_docstring(node).split("\n\n")[0].split())
    return list(pairs.items())


def instruction_pairs(path):
    try:
        lines = path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    except OSError as error:
        sys.exit(f"Can't read {path}: {error.strerror}.")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return [instruction_pair(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]


def instruction_pair(line, place):
    example = 'Each line must be an object such as {"instruction": "...", "input": "...", "output": "..."}.'
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        sys.exit(f"{place} is not JSON: {error.msg}. {example}")
    if not isinstance(row, dict):
        sys.exit(f"{place} is not a JSON object. {example}")
    row = {key.strip().lower(): value for key, value in row.items() if value is not None}
    row.setdefault("input", "")
    for key in ("instruction", "input", "output"):
        if not isinstance(row.get(key), str):
            sys.exit(f"{place} has no text under {key!r}. {example}")
    context = f"Input: {row['input']}\n" if row["input"] else ""
    return f"Instruction: {row['instruction']}\n{context}Answer:", f" {row['output']}"


def encode(tokenizer, prompt, answer):
    """Tokenise a pair. Only the answer gets labels."""
    prompt_ids, answer_ids = tokenizer(prompt).input_ids, [*tokenizer(answer).input_ids, tokenizer.eos_token_id]
    ids, labels = prompt_ids + answer_ids, [-100] * len(prompt_ids) + answer_ids
    return {"input_ids": ids[:MAX_TOKENS], "labels": labels[:MAX_TOKENS]}


def complete(model, tokenizer, prompt):
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    output = model.eval().generate(**inputs, max_new_tokens=40, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FILE.jsonl", help="rows of instruction, input and output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=24, help="updates, of 8 rows each (default: %(default)s)")
    parser.add_argument("--output", default="outputs/quickstart", help="the adapter's folder (default: %(default)s)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more")
    return options


def main():
    options = parse_options()
    pairs = instruction_pairs(options.data) if options.data else standard_library_pairs()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    usable = [pair for pair in pairs if len(tokenizer(pair[0]).input_ids) < MAX_TOKENS]
    if len(usable) < 2:
        sys.exit(
            f"{options.data} needs two or more rows whose prompt is under {MAX_TOKENS} tokens; it has {len(usable)}."
        )
    random.Random(0).shuffle(usable)
    rows = [encode(tokenizer, *pair) for pair in usable]
    held_out = min(HELD_OUT, max(len(rows) // 5, 1))
    print(f"{len(rows) - held_out} rows to train on and {held_out} held out, cut at {MAX_TOKENS} tokens.")
    if len(usable) < len(pairs):
        print(f"Left out {len(pairs) - len(usable)} rows whose prompt alone is that long.")

    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model).float()
    lora = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = LoopTrainer(
        model=get_peft_model(model, lora),
        args=TrainingArguments(
            output_dir=options.output,
            max_steps=options.steps,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=2,
            learning_rate=5e-4,
            logging_steps=4,
            disable_tqdm=False,
            save_strategy="no",
            report_to=[],
            label_names=["labels"],
            dataloader_pin_memory=torch.cuda.is_available(),
        ),
        train_dataset=rows[held_out:],
        eval_dataset=rows[:held_out],
        data_collator=DataCollatorForSeq2Seq(tokenizer),
    )

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()

    prompt, answer = usable[0]
    print(
        f"\nA held-out prompt:\n{prompt}\n  model:   {complete(trainer.model, tokenizer, prompt)}\n  expected:{answer}"
    )
    print(f"\nHeld-out loss: {before:.4f} before, {after:.4f} after. The adapter is in {options.output}.")


if __name__ == "__main__":
    main()
