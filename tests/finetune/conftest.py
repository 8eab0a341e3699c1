import pytest

from tests.harness import jobs


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return jobs.save_language_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return jobs.save_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(autouse=True)
def _no_reports(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
