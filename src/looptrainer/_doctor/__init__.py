"""`looptrainer doctor`: does LoopTrainer work with what is installed here, and on this machine's device?"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import logging
import platform
import textwrap
from collections.abc import Iterator
from typing import Any

from looptrainer import __version__, compat
from looptrainer._doctor.checks import CHECKS, default_device, device_checks
from looptrainer._utils.logging import logger

_PACKAGES = ("transformers", "accelerate", "torch", "peft", "trl")
_COVERAGE = {
    "combination": "yes, this combination of transformers, accelerate and torch",
    "release": "this transformers, but with another accelerate or torch",
    "no": "no; the checks below are the evidence",
}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def examine() -> dict[str, Any]:
    """Run the checks, and return the report that `--json` prints."""
    checks, (device, device_name) = [], default_device()
    for name, check in (CHECKS | device_checks(device)).items():
        try:
            with _quiet():
                ok, detail = check()
        except Exception as error:  # On an unknown release anything may break, and that is the finding.
            ok, detail = False, f"{type(error).__name__}: {error}"
        checks.append({"name": name, "ok": ok, "detail": detail})
    versions = {"looptrainer": __version__, "python": platform.python_version()}
    return {
        "versions": versions | {package: compat.installed(package) for package in _PACKAGES},
        "device": device_name,
        "tested": compat.coverage(),
        "features": dataclasses.asdict(compat.FEATURES),
        "checks": checks,
        "ok": all(check["ok"] for check in checks),
    }


def describe(report: dict[str, Any]) -> str:
    """Format the report of `examine` for the terminal."""
    lines = [f"{name:<14}{version or 'not installed'}" for name, version in report["versions"].items()]
    lines += [f"{'device':<14}{report['device']}", f"{'tested':<14}{_COVERAGE[report['tested']]}", ""]
    for title, wanted in (("Features present", True), ("Features absent, and guarded", False)):
        names = ", ".join(name for name, present in report["features"].items() if present == wanted)
        lines += [f"{title}:", textwrap.fill(names or "none", 100, initial_indent="  ", subsequent_indent="  "), ""]
    lines += [f"{'ok' if check['ok'] else 'FAIL':<6}{check['name']}: {check['detail']}" for check in report["checks"]]
    verdict = "LoopTrainer works here." if report["ok"] else "Do not train with LoopTrainer in this environment."
    return "\n".join([*lines, "", verdict])
