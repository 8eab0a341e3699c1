"""The data of the two configs beside this file: a CSV file's rows, or docstrings from Python's own library."""

import csv
import importlib
import inspect
import random
import sys

MODULES = "argparse", "asyncio", "datetime", "decimal", "logging", "pathlib", "threading", "zipfile"
MAX_TOKENS = 64


def docstrings():
    """Return each docstring's first paragraph, with its module's name as the category."""
    found = {}
    for name in MODULES:
        members = [member for _, member in inspect.getmembers(importlib.import_module(name), callable)]
        members = [member for member in members if str(getattr(member, "__module__", "")).startswith(name)]
        members += [method for member in members if inspect.isclass(member) for method in vars(member).values()]
        for member in filter(inspect.isroutine, members):
            if member.__doc__ and not getattr(member, "__name__", "_").startswith("_"):
                found.setdefault(" ".join(member.__doc__.strip().split("\n\n")[0].split()), name)
    return [{"text": text, "category": name} for text, name in found.items()]


def from_csv(path, columns):
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.DictReader(file, restval="") if any(row.values())]
    except (OSError, UnicodeError) as error:
        sys.exit(f"Can't read {path} as UTF-8: {error}")
    if len(rows) < 5 or not all(None not in row and all(map(row.get, columns)) for row in rows):
        sys.exit(f"{path} needs five or more rows, with commas, and a value in each of {', '.join(columns)}.")
    return rows


def part(rows, held_out):
    """Return the held-out fifth of the rows, or the rest."""
    rows = random.Random(0).sample(rows, len(rows))
    return rows[: len(rows) // 5] if held_out else rows[len(rows) // 5 :]


def texts(tokenizer, path=None, held_out=False):
    rows = part(from_csv(path, ["text"]) if path else docstrings(), held_out)
    encoded = (tokenizer(row["text"] + tokenizer.eos_token).input_ids[:MAX_TOKENS] for row in rows)
    return [{"input_ids": ids, "labels": ids} for ids in encoded]


class Labelled(list):
    def __init__(self, tokenizer, path=None, held_out=False):
        rows = from_csv(path, ["text", "category"]) if path else docstrings()
        self.id2label = dict(enumerate(sorted({row["category"] for row in rows})))
        self.label2id = {label: index for index, label in self.id2label.items()}
        super().__init__(
            {**tokenizer(row["text"], truncation=True, max_length=MAX_TOKENS), "labels": self.label2id[row["category"]]}
            for row in part(rows, held_out)
        )


def accuracy(prediction):
    return {"accuracy": float((prediction.predictions.argmax(-1) == prediction.label_ids).mean())}
