"""Run contenders in turn, each time in a fresh process, and print medians with their spread."""

import argparse
import json
import resource
import statistics
import subprocess
import sys


def peak_memory():
    """This process's, in GB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def contest(description, contenders, measure, rounds=3):
    """`measure(name)` returns a dict of figures. Ratios are of medians, to the first contender's."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--only", choices=contenders, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only)))
        return
    results = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name in contenders:
            child = subprocess.run([sys.executable, sys.argv[0], "--only", name], capture_output=True, text=True)
            if child.returncode:
                sys.exit(f"{name} failed:\n{child.stderr}")
            results[name].append(json.loads(child.stdout.splitlines()[-1]))
    figures = list(results[contenders[0]][0])
    print("| | " + " | ".join(figures) + " |\n" + "| --- " * (len(figures) + 1) + "|")
    for name, runs in results.items():
        cells = []
        for figure in figures:
            values = [run[figure] for run in runs]
            middle, base = statistics.median(values), statistics.median(run[figure] for run in results[contenders[0]])
            cells.append(f"{middle:.2f} ({min(values):.2f} to {max(values):.2f}), {middle / base:.2f}x")
        print(f"| {name} | " + " | ".join(cells) + " |")
