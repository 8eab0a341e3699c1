"""Notice when upstream changes a function that our loop stands in for or corrects."""

import ast
import difflib
import hashlib
import tempfile
from pathlib import Path

from packaging.version import Version

from tools.cells import ROOT, read_table
from tools.environments import run

HASHES = ROOT / "tests" / "compat_matrix" / "upstream_hashes.json"
WATCHED = (
    # Replaced by the phases, or stopped half-way by `prepare`
    "_inner_training_loop",
    "_run_epoch",
    "_finalize_training",
    "_init_training_state",
    "set_initial_training_values",
    # Called, with their arithmetic or their calls taken for granted
    "train",
    "training_step",
    "compute_loss",
    "get_batch_samples",
    "_get_num_items_in_batch",
    "_maybe_log_save_evaluate",
    "_evaluate",
)


def functions(source):
    """The watched methods of `Trainer`, without docstrings and annotations."""
    trainer = next(node for node in ast.parse(source).body if getattr(node, "name", "") == "Trainer")
    found = {node.name: node for node in trainer.body if getattr(node, "name", "") in WATCHED}
    for function in found.values():
        if ast.get_docstring(function) is not None:
            del function.body[0]
        function.returns = None
        for node in ast.walk(function):
            if isinstance(node, ast.arg):
                node.annotation = None
    return found


def _shape(node):
    # ast.dump would do, but what it prints of empty fields depends on the Python that runs it.
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.AST):
        parts = [(name, _shape(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, parts
    return [_shape(item) for item in node] if isinstance(node, list) else node


def hashes(source):
    shapes = {name: ascii(_shape(function)) for name, function in sorted(functions(source).items())}
    return {name: hashlib.sha256(shape.encode()).hexdigest()[:12] for name, shape in shapes.items()}


def download(release=None):
    """The version and `trainer.py` of a release; by default the newest."""
    with tempfile.TemporaryDirectory() as folder:
        requirement = f"transformers=={release}" if release else "transformers"
        run("uv", "pip", "install", "--quiet", "--no-deps", "--python-version", "3.14", "--target", folder, requirement)
        version = next(Path(folder).glob("transformers-*.dist-info")).stem.removeprefix("transformers-")
        return version, Path(folder, "transformers", "trainer.py").read_text(encoding="utf-8")


def baseline(version):
    """The newest tested release that is not newer than `version`, and its hashes."""
    table = read_table(HASHES)
    name = max((name for name in table if Version(name) <= Version(version)), key=Version, default=next(iter(table)))
    return name, table[name]


def changed(known, source):
    current = hashes(source)
    return [name for name in WATCHED if known.get(name) != current.get(name)]


def diff(names, old_source, new_source):
    old, new = functions(old_source), functions(new_source)
    lines = []
    for name in names:
        before, after = (ast.unparse(side[name]).splitlines() if name in side else [] for side in (old, new))
        lines += difflib.unified_diff(before, after, f"tested/{name}", f"new/{name}", lineterm="")
    return "\n".join(lines)
