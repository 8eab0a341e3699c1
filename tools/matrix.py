"""Run `tests/compat_matrix` in an environment, and say what came of it."""

import json
import subprocess
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from tools.cells import ROOT
from tools.environments import process_environment

MOST_SKIPPED = 0.2  # the oldest release lacks the features of about one test in six


def run_tests(python, pytest_arguments=()):
    """The versions that ran, the counts of tests, and the cases in which Trainer's gradient was found wrong."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "-n", "auto", "--maxprocesses=4", "--disable-warnings", "-o", "junit_family=xunit1"]
        command = [python, "-m", "pytest", "tests/compat_matrix", *options, f"--junitxml={report}", *pytest_arguments]
        status = subprocess.call(command, cwd=ROOT, env=process_environment())
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    facts = {item.get("name"): item.get("value") for case in cases for item in case.iter("property")}
    failed = sum(case.find("failure") is not None or case.find("error") is not None for case in cases)
    skipped = sum(case.find("skipped") is not None for case in cases)
    wrong = [name for name, value in facts.items() if name.startswith("stock_wrong:") and value == "True"]
    return {
        **json.loads(facts.get("versions", "{}")),
        "passed": len(cases) - failed - skipped,
        "skipped": skipped,
        "failed": failed or int(status != 0),
        "stock_wrong": sorted(name.removeprefix("stock_wrong:") for name in wrong),
    }


def summary(result):
    return f"{result['passed']} passed, {result['failed']} failed, {result['skipped']} skipped"


def acceptable(result):
    return not result["failed"] and result["skipped"] <= MOST_SKIPPED * (result["passed"] + result["skipped"])
