"""Pushing to the Hub, against a local fake."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import transformers.trainer
from huggingface_hub.utils import filter_repo_objects

from looptrainer._checkpoint import validation
from tests.harness.case import Case, looping
from tests.harness.differential import OUR_FILES, compare
from tests.harness.runs import given
from tests.harness.tasks import collate, word_tokenizer


class FakeHub:
    def __init__(self):
        self.commits, self.pool = [], ThreadPoolExecutor(1)

    def create_repo(self, name, **options):
        return SimpleNamespace(repo_id=f"someone/{name}")

    def upload_folder(self, folder_path, commit_message, path_in_repo=None, run_as_future=False, **options):
        files = sorted(path.name for path in Path(folder_path).iterdir() if not OUR_FILES.fullmatch(path.name))
        files = [name for name in files if "checkpoint-" not in name]  # 4.36 to 4.38 push before they rename.
        assert path_in_repo is None or validation.fault(Path(folder_path)) is None

        def upload():
            time.sleep(0.1)  # The upload is still running when training ends, unless the loop waits.
            self.commits.append((commit_message, path_in_repo, files))

        future = self.pool.submit(upload)
        return future if run_as_future else future.result()


def test_push_to_hub(monkeypatch):
    hub = FakeHub()
    for name, fake in {
        "create_repo": hub.create_repo,
        "upload_folder": hub.upload_folder,
        "hf_api": lambda: hub,
    }.items():
        monkeypatch.setattr(transformers.trainer, name, fake, raising=False)

    def commits_when_train_returns(trainer):
        hub.commits.clear()
        trainer.train()
        return list(hub.commits)

    options = {"push_to_hub": True, "hub_strategy": "checkpoint", "hub_always_push": True, "save_strategy": "epoch"}
    commits = compare(Case("causal", options, drive=commits_when_train_returns)).output
    assert [folder for _, folder, _ in commits][:4] == [None, "last-checkpoint"] * 2
    assert "trainer_state.json" in commits[-1][2]


def test_samples_of_the_training_data_are_not_uploaded():
    class Collator:
        tokenizer = word_tokenizer()

        def __call__(self, rows):
            return collate(rows)

    Path("out").mkdir()
    # Release 0.1 wrote this file.
    Path("out/samples.jsonl").write_text(json.dumps({"step": 1, "prompt": "w2", "output": "w3"}) + "\n")
    given(Case("causal").but(max_steps=2), data_collator=Collator).train(looping(sample_steps=2, sample_tokens=2))
    assert len(Path("out/_samples.jsonl").read_text().splitlines()) == 2
    assert list(filter_repo_objects(os.listdir("out"), ignore_patterns=["_*", "checkpoint-*"])) == []
