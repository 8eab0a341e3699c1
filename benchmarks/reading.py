"""What a fine-tuning job's data costs to prepare, for a file and for one ten times as large."""

import csv
import json
import multiprocessing
import random
import string
import tempfile
import time
from pathlib import Path

from _contest import command_line, peak_memory, print_table, run_rounds

MODEL, FORMATS = "HuggingFaceTB/SmolLM2-135M-Instruct", ["jsonl", "json", "csv", "parquet"]


def write(path, count):
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) for _ in range(2000)]
    rows = [{key: " ".join(rng.choices(words, k=40)) for key in ("question", "answer")} for _ in range(count)]
    for row in rows:  # This makes the file large enough to show in memory, if it were held there.
        row["notes"] = rng.randbytes(2000).hex()
    if path.suffix == ".parquet":
        import pandas as pd

        pd.DataFrame(rows).to_parquet(path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *map(dict.values, rows)])
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def measure(path):
    from looptrainer.finetune import FinetuneConfig
    from looptrainer.finetune._preview import previewed
    from looptrainer.finetune._progress import ProgressChannel

    began = []
    channel = ProgressChannel(
        [lambda progress: progress.message.startswith("Reading") and began.append(time.perf_counter())]
    )
    with previewed(FinetuneConfig(model=MODEL, data=path, cache=False), channel):
        return {"seconds": time.perf_counter() - began[0], "peak GB": peak_memory()}


def main():
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, default=2000, help="in the smaller file (default: %(default)s)")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--folder", type=Path, help="for the files (default: a temporary one)")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.folder / options.only)))
        return
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for kind in options.formats:
            paths = {count: Path(folder, f"{count}.{kind}") for count in (options.rows, 10 * options.rows)}
            for count, path in paths.items():
                # In a process of its own: on Linux a child's peak memory starts at its parent's.
                (writer := multiprocessing.Process(target=write, args=(path, count))).start()
                writer.join()
            print(f"\n{kind}: {' and '.join(f'{path.stat().st_size / 1e6:.0f}' for path in paths.values())} MB\n")
            print_table(
                run_rounds([path.name for path in paths.values()], options.rounds, "--folder", folder), digits=3
            )


if __name__ == "__main__":
    main()
