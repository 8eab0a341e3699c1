"""The compat layer's picture of the installed release, and `looptrainer doctor`."""

import dataclasses
import inspect
import json

import pytest
import transformers

from looptrainer import cli, compat
from tests.harness import stock
from tests.harness.case import isolated
from tools import drift
from tools.cells import read_table

# These flags were true before a fault or a detour came in, and are true again from the release they name.
RETURNING = {"callbacks_wired", "item_count_reaches_loss", "sync_each_batch", "loss_summed_in_place"}


def test_each_guard_knows_from_which_release_it_is_unneeded():
    for guard in dataclasses.fields(compat.FEATURES):
        present, unneeded = getattr(compat.FEATURES, guard.name), stock.since(guard.metadata["unneeded_from"])
        assert present == unneeded or (present and guard.name in RETURNING), guard.name


def test_the_recorded_hashes_are_this_release_s():
    recorded = read_table(drift.HASHES).get(transformers.__version__)
    if recorded is None:
        pytest.skip("no hashes are recorded for this release")
    assert "_inner_training_loop" in recorded
    assert drift.hashes(inspect.getsource(transformers.trainer)) == recorded


def test_doctor(capsys, record_property):
    with isolated():
        status = cli.main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    record_property("versions", json.dumps({k: v for k, v in report["versions"].items() if k != "looptrainer"}))
    assert report["versions"]["transformers"] == transformers.__version__
    assert [check["detail"] for check in report["checks"] if not check["ok"]] == []
    assert status == 0
    plain, causal = report["checks"][2:]
    assert "Trainer is" in plain["detail"]  # Its loss is a mean over tokens, and it takes no count of them.
    assert ("Trainer is" in causal["detail"]) == stock.wrong_gradient("causal", short_window=True)
