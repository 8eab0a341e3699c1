"""Rows are prepared once, on all cores, and again whenever anything that they were made from has changed."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from looptrainer.finetune._data import cache, split_reader, workers
from tests.harness import jobs
from tests.harness.jobs import dry_run, jsonl, refusal, sums


@pytest.fixture
def prepared(monkeypatch):
    """How often rows were read."""
    calls, write = [], split_reader.SplitReader.write
    monkeypatch.setattr(split_reader.SplitReader, "write", lambda *a, **k: calls.append(1) or write(*a, **k))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    return calls


def test_a_second_start_reads_no_row_and_says_the_same(model, prepared):
    data = jsonl([{**row, "id": 1} for row in sums(40)])
    first = dry_run(model, data)
    os.utime(data)
    assert dry_run(model, data, "--learning-rate", 1) == first
    jobs.finished(jobs.config(model, data, max_steps=1))
    assert len(prepared) == 1


def test_any_change_is_noticed(model, prepared):
    data = jsonl([{"question": "Q", "answer": "A" * 9}])
    Path("t.jinja").write_text(jobs.CHAT)
    options = [
        [],
        ["--system-prompt", "S"],
        ["--no-completions-only"],
        ["--max-length", 99],
        ["--chat-template", "t.jinja"],
    ]
    for each in options:
        dry_run(model, data, *each)
    Path("t.jinja").write_text("!" + jobs.CHAT)
    assert dry_run(model, data, *options[-1])["examples"][0]["text"].startswith("!")
    shutil.copytree(model, "other")
    jobs.tokenizer(special=("<|end|>", "<|start|>")).save_pretrained("other")
    dry_run("other", data)
    times = Path(data).stat()
    jsonl([{"question": "Q", "answer": "B" * 9}])
    os.utime(data, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "BBB" in dry_run(model, data)["examples"][0]["text"]
    assert len(prepared) == 8


def test_a_changed_picture_is_noticed(vision_model, prepared):
    data = jsonl(jobs.drawn(2))
    dry_run(vision_model, data), dry_run(vision_model, data)
    Image.new("RGB", (64, 64)).save("1.png")
    dry_run(vision_model, data)
    assert len(prepared) == 2


def test_a_damaged_entry_is_made_again_and_an_old_one_is_deleted(model, prepared):
    first = dry_run(model, jsonl(sums(3)))
    (file,) = cache.cache_folder().glob("*/examples.arrow")
    file.write_bytes(file.read_bytes()[:-100])
    assert dry_run(model, "rows.jsonl") == first
    os.utime(file.parent, (0, 0))
    dry_run(model, jsonl(sums(4)))
    assert not file.exists()


def test_without_a_cache(model, prepared):
    dry_run(model, jsonl(sums(3)), "--no-cache")
    assert not Path("cache").exists()
    Path("cache").write_text("This file is in the folder's way.")
    assert dry_run(model, "rows.jsonl")["rows"]["train"] == 3


def test_a_preview_of_the_first_rows_reads_no_further(model):
    Path(jsonl(sums(5))).write_text(Path("rows.jsonl").read_text() + "broken")
    assert dry_run(model, "rows.jsonl", "--first-rows", 3)["rows"]["read"] == 3
    assert jobs.command(model, "rows.jsonl", "--first-rows", 3)[0] == 2


def test_workers_give_the_same_examples_and_errors(model, monkeypatch):
    rows = [{**row, "answer": "" if index == 70 else row["answer"], "id": index} for index, row in enumerate(sums(100))]
    alone = dry_run(model, jsonl(rows), "--no-cache")
    monkeypatch.setattr(workers, "_SECONDS_ALONE", 0)
    monkeypatch.setattr(workers, "_cores", lambda: 2)
    monkeypatch.setattr(split_reader, "_ROWS_PER_TASK", 7)
    assert dry_run(model, "rows.jsonl", "--no-cache") == alone
    assert "line 101: the column 'reward'" in refusal(model, jsonl([*rows, {**rows[0], "reward": 1}]))
    assert len(set(workers.in_parallel(lambda _: os.getpid(), range(20)))) > 1
