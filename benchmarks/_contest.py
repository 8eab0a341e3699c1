"""Run contenders in turn, each time in a fresh process, and print medians with their spread."""

import argparse
import json
import resource
import statistics
import subprocess
import sys


def peak_memory():
    """This process's peak resident memory, in GB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def command_line(description, rounds=3):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds, help="default: %(default)s")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    return parser


def run_rounds(contenders, rounds, *arguments):
    """Each contender's figures, one dict per round. The script is started again with `--only` and `arguments`.

    The first and the last must run. One between them may be missing from the installed releases.
    """
    contenders = list(contenders)
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in contenders:
            command = [sys.executable, *sys.argv, *arguments, "--only", name]
            child = subprocess.run(command, capture_output=True, text=True)
            if child.returncode:
                if name in (contenders[0], contenders[-1]):
                    sys.exit(f"{name} failed:\n{child.stderr}")
                print(f"{name} is left out, as it failed: {child.stderr.strip().splitlines()[-1]}")
            else:
                results[name].append(json.loads(child.stdout.splitlines()[-1]))
    return {name: runs for name, runs in results.items() if runs}


def median(runs, figure):
    return statistics.median(run[figure] for run in runs)


def print_table(results, digits=2):
    """Print a Markdown table of medians and ranges, each with its ratio to the first contender's median."""
    first = next(iter(results.values()))
    print("| | " + " | ".join(first[0]) + " |\n" + "| --- " * (len(first[0]) + 1) + "|")
    for name, runs in results.items():
        cells = []
        for figure in first[0]:
            values, middle = [run[figure] for run in runs], median(runs, figure)
            spread = f"{min(values):.{digits}f} to {max(values):.{digits}f}"
            cells.append(f"{middle:.{digits}f} ({spread}), {middle / median(first, figure):.2f}x")
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


def run_benchmark(description, contenders, measure, rounds=3):
    """Run a whole benchmark from the command line. `measure(name)` returns a dict of figures."""
    options = command_line(description, rounds).parse_args()
    if options.only:
        print(json.dumps(measure(options.only)))
    else:
        print_table(run_rounds(contenders, options.rounds))
