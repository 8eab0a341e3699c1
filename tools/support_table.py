"""Generate the tables of docs/compatibility.md from the cells and the sweep's results."""

import itertools
import re

from tools.cells import CELLS, RESULTS, ROOT, read_table

PAGE = ROOT / "docs" / "compatibility.md"
CASES = {
    "plain:even": "A model that takes no label count",
    "plain:short_window": "The same, with a short last window",
    "causal:even": "A causal LM (Llama)",
    "causal:short_window": "The same, with a short last window",
    "causal:smoothing": "The same, with label smoothing",
    "causal:stream_tail": "The same, on a stream that ends inside a window",
    "classifier:even": "An encoder classifier (BERT)",
    "seq2seq:even": "An encoder-decoder (T5)",
}


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def cells_table(results):
    columns = ["transformers", "python", "torch", "accelerate", "peft", "trl"]
    rows = [
        [*(cell[key] for key in columns), results[name]["passed"], results[name]["skipped"], _escaped(cell["why"])]
        for name, cell in CELLS.items()
        if name in results
    ]
    header = [*(key.replace("python", "Python") for key in columns), "Passed", "Skipped", "Why it is tested"]
    return table(header, rows)


def _escaped(text):
    return text.replace("**kwargs", "`**kwargs`")


def swept(results):
    passed = [name for name, result in results.items() if name not in CELLS and not result["failed"]]
    failed = [name for name, result in results.items() if result["failed"]]
    return f"Also passed: {', '.join(passed)}." + (f"\n\nFailed: {', '.join(failed)}." if failed else "")


def wrong_table(results):
    releases = {name: result for name, result in results.items() if name == result.get("transformers")}
    rows = []
    for case, label in CASES.items():
        spans = []
        for wrong, names in itertools.groupby(releases, lambda name, case=case: case in releases[name]["stock_wrong"]):
            first, *others = names
            if wrong:
                spans.append(f"{first} to {others[-1]}" if others else first)
        rows.append([label, ", ".join(spans) or "none"])
    return table(["With accumulation", "`Trainer`'s gradient is wrong on"], rows)


def render():
    results, page = read_table(RESULTS), PAGE.read_text()
    for name, make in (("cells", cells_table), ("sweep", swept), ("wrong", wrong_table)):
        block = f"<!-- generated: {name} -->\n{make(results)}\n<!-- end -->"
        page = re.sub(rf"<!-- generated: {name} -->.*?<!-- end -->", lambda _, block=block: block, page, flags=re.S)
    return page


def write():
    PAGE.write_text(render())
