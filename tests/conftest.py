import gc
import multiprocessing
import os
import tempfile

import pytest

# Before torch loads: results must not depend on the machine's GPUs or cores, and workers are forked.
if os.environ.get("LOOPTRAINER_TEST_DEVICE") == "cuda":  # one device, or Trainer would use DataParallel
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
else:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers report their use

# A job caches its tokenized rows beside the cache of `datasets`, which tests must neither fill nor be helped by.
os.environ["HF_DATASETS_CACHE"] = (_CACHE := tempfile.TemporaryDirectory(prefix="looptrainer-tests-")).name

multiprocessing.set_start_method("fork", force=True)  # from Python 3.14 not the default, which needs pickling

pytest.register_assert_rewrite("tests.harness")

if os.environ.get("LOOPTRAINER_TEST_DEVICE") == "sim":
    from tests.harness import simulated_device

    simulated_device.install()


# The tests of what differs most between releases. `--core` runs these alone.
CORE = (
    "test_drop_in.py",
    "compat/*",
    "step/test_gradients.py",
    "step/test_losses.py",
    "step/test_loss_weighting.py",
    "step/test_hazards.py",
    "step/test_two_processes.py",
    "loop/test_phases.py",
    "loop/test_rewritten_phases.py",
    "data/test_resume.py",
    "checkpoint/test_loading.py",
    "session/test_session.py",
    "evaluation/*",
    "data/test_order.py",
)


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="run only the tests of what differs most between releases")
    parser.addoption("--slow", action="store_true", help="run the slow tests too")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        in_core = any(item.path.match(f"compat_matrix/{pattern}") for pattern in CORE)
        too_slow = item.get_closest_marker("slow") and not config.getoption("--slow")
        return not too_slow and (in_core or not config.getoption("--core"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture
def _small_pieces(monkeypatch):
    """For a tiny model padding is cheaper than another piece, so unpad=True would regroup little."""
    monkeypatch.setattr("looptrainer._unpad.grouping._PASS_COST", {"cpu": 64, "other": 64})


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gc.freeze()  # Trainer collects garbage several times per run; this keeps that cheap
