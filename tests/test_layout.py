"""The rules that keep the package's structure, held against its source."""

import ast
from pathlib import Path

import pytest

import looptrainer

PACKAGE = Path(looptrainer.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
# A module imports from its own row and from those above it.
ROWS = [
    {"run", "options", "_shadow", "_notices", "_generators", "_modules", "_ranks", "_cut"},
    {"_refusal", "_decoding"},
    {"_compat", "compat"},
    {"_inventory", "_throughput"},
    {"_count_use", "_ledger", "_metrics", "_objective", "_origins", "_retry", "_signals", "_subclasses"},
    {"_unpad"},
    {"_agreement", "_bypass", "_checkpoint", "_evaluation", "_buffers", "_guard", "_samples", "_replay", "_weighing"},
    {"_data", "_splitter", "_trained"},
    {"_passes", "_reports"},
    {"_boundary", "_progress"},
    {"_residents"},
    {"_crew"},
    {"trainer"},
    {"_session", "_with_loop"},
    {"session", "finetune", "launch"},
    {"_doctor", "cli", "__main__", "__init__"},
]
OUTSIDE_COMPAT = sorted(name for name in MODULES if name.split(".")[0] not in ("_compat", "compat"))


def row(module):
    return next(index for index, names in enumerate(ROWS) if module.split(".")[0] in names)


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    names = (name.removeprefix("looptrainer.") for name in imports(tree) if name.startswith("looptrainer."))
    return [name for name in names if name != "__version__"]


def probes(tree):
    """Places that read a version, or ask whether something exists."""
    found = [name for name in imports(tree) if name.startswith(("packaging", "importlib.metadata"))]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in ("__version__", "FEATURES", "signature"):
            found.append(node.attr)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("hasattr", "getattr"):
            asks = node.func.id == "hasattr" or len(node.args) == 3
            found += [ast.unparse(node.args[1]).strip("'")] * asks
        elif isinstance(node, ast.ExceptHandler) and node.type is not None:
            found += [name for name in ("ImportError", "AttributeError", "TypeError") if name in ast.unparse(node.type)]
    return set(found)


@pytest.mark.parametrize("name", sorted(MODULES))
def test_imports_point_one_way(name):
    assert [target for target in own_imports(MODULES[name]) if row(target) > row(name)] == []


@pytest.mark.parametrize("name", [name for name in OUTSIDE_COMPAT if name != "__init__"])
def test_compat_is_entered_by_its_front(name):
    assert [target for target in own_imports(MODULES[name]) if target.startswith("_compat")] == []


@pytest.mark.parametrize("name", OUTSIDE_COMPAT)
def test_only_compat_probes_upstream(name):
    allowed = {
        "_subclasses": {"signature", "TypeError", "__func__"},  # of the user's own overrides
        "_with_loop": {"signature"},  # to show it with one more parameter
        "launch._targets": {
            "signature",
            "TypeError",
            "importlib.metadata.packages_distributions",
        },  # of whatever a config names
        "launch._record": {"importlib.metadata.distributions"},  # which it stores
        "_doctor": {"FEATURES"},  # which it prints
    }
    assert probes(MODULES[name]) <= allowed.get(name, set())


def test_probes_are_recognised():
    source = "import packaging\nhasattr(t, 'a'); getattr(t, 'b', 0); getattr(t, 'c'); torch.__version__"
    assert probes(ast.parse(source)) == {"packaging", "a", "b", "__version__"}


def test_phases_are_short():
    methods = [node for node in ast.walk(MODULES["trainer"]) if isinstance(node, ast.FunctionDef)]
    assert [method.name for method in methods if method.end_lineno - method.lineno >= 40] == []
