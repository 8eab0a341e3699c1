"""What only the compat layer may do. The direction of imports is checked by import-linter, in `dev.py lint`."""

import ast
from pathlib import Path

import looptrainer

PACKAGE = Path(looptrainer.__file__).parent
OUTSIDE_COMPAT = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.relative_to(PACKAGE).parts[0] not in ("_compat", "compat.py")
}


def version_reads(tree):
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            names = (".".join(filter(None, (getattr(node, "module", None), alias.name))) for alias in node.names)
            found |= {name for name in names if name.startswith(("packaging", "importlib.metadata"))}
        elif isinstance(node, ast.Attribute) and node.attr in ("__version__", "FEATURES"):
            found.add(node.attr)
    return found


def test_only_compat_reads_versions():
    assert {name: found for name, tree in OUTSIDE_COMPAT.items() if (found := version_reads(tree))} == {
        "launch._targets": {"importlib.metadata.packages_distributions"},  # It names the package to install.
        "launch._record": {"importlib.metadata.distributions"},  # It stores the versions.
        "_doctor.__init__": {"FEATURES"},  # It prints them.
    }


def test_version_reads_are_recognised():
    source = "import packaging\nfrom importlib.metadata import version\ntorch.__version__"
    assert version_reads(ast.parse(source)) == {"packaging", "importlib.metadata.version", "__version__"}
