"""Formats, chat templates, what is trained, and which rows are evaluated on."""

import base64
import datetime
import json
import re
from pathlib import Path

import datasets
import pytest
import transformers
import trl

from looptrainer.finetune._data.answers import AnswerFinder
from looptrainer.finetune._data.template import Template
from looptrainer.finetune._data.turns import text_turn
from tests.harness import jobs
from tests.harness.jobs import dry_run, jsonl, refusal, sums

TURNS = [("system", "S"), ("user", "Q1"), ("assistant", "A1"), ("user", "A1"), ("assistant", "A2")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SHARED = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in TURNS]
PAIR = [("user", "Q"), ("assistant", "A")]
FORMATS = [
    ("prompt/completion", {"prompt": "Q", "completion": "A", "id": 1}, PAIR),
    ("prompt/completion", {"prompt": MESSAGES[:2], "completion": MESSAGES[2:]}, TURNS),
    ("question/answer", {"question": "Q", "answer": "A", "system": "S"}, [("system", "S"), *PAIR]),
    ("Alpaca", {"instruction": "Q", "input": "", "output": "A", "text": "all in one"}, PAIR),
    ("Alpaca", {"instruction": "Q", "input": "I", "output": "A"}, [("user", "Q\n\nI"), PAIR[1]]),
    ("input/output", {"input": "Q", "output": "A"}, PAIR),
    ("chat", {"messages": MESSAGES}, TURNS),
    ("chat", {"messages": json.dumps([*MESSAGES, MESSAGES[1]])}, TURNS),
    ("ShareGPT", {"conversations": SHARED}, TURNS),
]


def only(report):
    (example,) = report["examples"]
    return example["text"], example["trained"]


def written(turns):
    text = "".join(f"<|start|>{role}\n{content}<|end|>\n" for role, content in turns)
    return text, [f"{content}<|end|>" for role, content in turns if role == "assistant"]


@pytest.mark.parametrize(("name", "row", "turns"), FORMATS)
def test_formats_are_detected_and_every_answer_is_trained(model, name, row, turns):
    report = dry_run(model, jsonl([row]))
    assert (report["formats"], only(report)) == ([name], written(turns))


def test_all_of_a_plain_text_is_trained_and_all_of_a_chat_on_request(model):
    assert only(dry_run(model, jsonl([{"text": "abc"}]))) == ("abc<|eos|>", ["bc<|eos|>"])
    text, trained = only(dry_run(model, jsonl([{"messages": MESSAGES}]), "--no-completions-only"))
    assert trained == [text.removeprefix("<|start|>")]


def test_a_turn_with_no_weight_is_not_trained(model):
    messages = [{**turn, "weight": int(turn["content"] == "A2")} for turn in MESSAGES]
    assert only(dry_run(model, jsonl([{"messages": messages}])))[1] == ["A2<|end|>"]


def test_a_mapping_overrides_detection(model):
    data = jsonl([{"question": "A", "answer": "B", "Die Frage": "Q"}])
    assert only(dry_run(model, data, "--columns", "prompt=die frage", "completion=question")) == written(PAIR)
    assert only(dry_run(model, data, "--columns", "text=answer"))[0] == "B<|eos|>"
    assert refusal(model, data, "--columns", "text=answr").endswith("Did you mean 'answer'?")


def test_the_fallback_and_other_templates(tmp_path):
    bare, data = jobs.save_language_model(tmp_path / "bare", template=None), jsonl([{"messages": MESSAGES[1:]}])
    report = dry_run(bare, data)
    text = "### User:\nQ1\n\n### Assistant:\nA1<|eos|>\n\n### User:\nA1\n\n### Assistant:\nA2<|eos|>\n\n"
    assert only(report) == (text, ["A1<|eos|>", "A2<|eos|>"])
    assert (report["chat_template"], "no chat template" in report["said"]) == ("fallback", True)
    assert only(dry_run(bare, data, "--chat-template", "none"))[0] == "Q1A1<|eos|>A1A2<|eos|>"
    Path("open.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    assert only(dry_run(bare, data, "--chat-template", "open.jinja"))[1] == ["assistant: A1", "assistant: A2<|eos|>"]
    Path("strict.jinja").write_text("{{ raise_exception('no!') }}")
    assert "line 1: the chat template refuses this row (no!)" in refusal(bare, data, "--chat-template", "strict.jinja")


def test_a_template_that_rewrites_earlier_turns(model):
    thinking = "{{ turn.content if loop.last else turn.content.split('</think>')[-1] }}"
    Path("t.jinja").write_text(jobs.CHAT.replace("{{ turn.content }}", thinking))
    messages = [
        turn | {"content": "<think>t</think>" * (turn["role"] == "assistant") + turn["content"]} for turn in MESSAGES
    ]
    arguments = model, jsonl([{"messages": messages}]), "--chat-template", "t.jinja"
    trained = [example["trained"] for example in dry_run(*arguments)["examples"]]
    assert trained == [["<think>t</think>A1<|end|>"], ["<think>t</think>A2<|end|>"]]
    assert only(dry_run(*arguments, "--ignore", "reasoning"))[1] == ["A1<|end|>", "A2<|end|>"]


def test_a_template_writes_the_date_on_which_the_run_began():
    words = jobs.tokenizer('{{ strftime_now("%d %b %Y") }}' + jobs.CHAT)
    template = Template(words, jobs.config("m", "d"), datetime.datetime(2020, 2, 3))
    assert template.render([text_turn(*turn) for turn in PAIR], None, {}).startswith("03 Feb 2020<|start|>")
    assert "strftime_now" in words.chat_template


REAL_TEMPLATES = sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja"))


@pytest.mark.skipif(not REAL_TEMPLATES, reason="this TRL ships no templates")
def test_the_templates_of_real_models():
    """Each answer is trained, and no question."""
    turns = [text_turn(role, f"{role[0].upper()}#{i}") for i, role in enumerate(["user", "assistant"] * 2)]
    words, passed = jobs.tokenizer(), 0
    words.bos_token = "<|start|>"
    for file in (file for file in REAL_TEMPLATES if "training" not in file.name):
        source = file.read_text(encoding="utf-8")
        words.chat_template = source
        try:
            if "A#3" not in words.apply_chat_template(
                [{**turn, "content": turn["content"][0]["text"]} for turn in turns], tokenize=False
            ):
                continue
        except Exception:  # It is a processor's template, which takes parts only.
            continue
        text, answers = AnswerFinder(Template(words, jobs.config("m", "d"), datetime.datetime.now())).find(
            turns, None, {}
        )
        found = [re.findall("[UA]#[0-9]", text[answer.start : answer.end]) for answer in answers]
        assert found == [["A#1"], ["A#3"]], file.name
        passed += 1
    assert passed > 0


def test_tool_calls_are_trained_and_their_results_are_not(model):
    calls = (
        "{% for call in turn.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    )
    Path("t.jinja").write_text(jobs.CHAT.replace("{{ turn.content }}", "{{ turn.content }}" + calls))
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"n": 1}'}}]}
    data = jsonl([{"messages": [MESSAGES[1], call, {"role": "tool", "content": 2}, MESSAGES[4]]}])
    assert only(dry_run(model, data, "--chat-template", "t.jinja"))[1] == ['f{"n": 1}<|end|>', "A2<|end|>"]
    assert "the chat template leaves out turn 2" in refusal(model, data)


def test_an_answer_is_never_cut(model):
    def rows(long):
        return jsonl([{"question": "q", "answer": "a" * (100 if index < long else 10)} for index in range(10)])

    report = dry_run(model, rows(3), "--max-length", 40)
    assert (report["rows"]["train"], report["rows"]["dropped_truncated"]) == (7, 3)
    assert all(example["trained"] == ["a" * 10 + "<|end|>"] for example in report["examples"])
    assert "Dropped 3 rows for training that max_length=40 cuts off" in report["said"]
    whole = int(re.search(r"4 of 10 rows.*=(\d+) every row fits", refusal(model, rows(4), "--max-length", 40))[1])
    assert dry_run(model, rows(4), "--max-length", whole)["rows"]["train"] == 10
    assert "takes 512 tokens at most" in refusal(model, rows(4), "--max-length", 513)


@pytest.mark.parametrize("more", [[], ["--no-completions-only"]])
def test_a_long_chat_keeps_the_answers_that_fit(model, more):
    messages = [*MESSAGES[:4], {"role": "assistant", "content": "z" * 50}]
    report = dry_run(model, jsonl([{"messages": messages}]), "--max-length", 70, *more)
    text, trained = only(report)
    assert ("z" in text + "".join(trained), "A1<|end|>" in trained[0]) == (False, True)
    assert (
        "Shortened 1 chat for training to the answers that fit max_length=70, which leaves out 1 answer"
        in report["said"]
    )


@pytest.mark.parametrize("name", ["rows.jsonl", "book.txt", "book.md"])
def test_a_long_document_is_split_and_each_token_is_trained_once(model, name, monkeypatch):
    monkeypatch.setattr("looptrainer.finetune._data.sources._CHARACTERS_AT_ONCE", 10**6)
    text = "\n".join(f"Line {number}" for number in range(100))
    Path(name).write_text(json.dumps({"text": text}) if name.endswith("jsonl") else text)
    report = dry_run(model, name, "--max-length", 64)
    assert "".join(example["trained"][0] for example in report["examples"]) == text[1:] + "<|eos|>"
    assert report["tokens"]["max"] == 64


def test_a_document_past_the_limit_of_a_row_ends_once(model, monkeypatch):
    monkeypatch.setattr("looptrainer.finetune._data.sources._CHARACTERS_AT_ONCE", 50)
    Path("book.txt").write_text(text := "".join(f"Line {number}\n" for number in range(40)))
    assert "".join(texts(dry_run(model, "book.txt"), "train")) == text.rstrip() + "<|eos|>"


def test_a_text_that_has_its_end_token_gets_no_second(model):
    assert only(dry_run(model, jsonl([{"text": "abc<|eos|>\n"}])))[0] == "abc<|eos|>"


def test_the_work_for_a_chat_is_linear_in_its_length(model, monkeypatch):
    rendered, render = [], Template.render
    monkeypatch.setattr(
        Template, "render", lambda self, turns, *a, **k: rendered.extend(turns) or render(self, turns, *a, **k)
    )

    def work(exchanges):
        rendered.clear()
        report = dry_run(model, jsonl([{"messages": MESSAGES[1:3] * exchanges}]), "--no-cache")
        assert len(only(report)[1]) == exchanges
        return len(rendered)

    assert work(16) - work(8) == work(9) - work(1)


def texts(report, split):
    return [example["text"] for example in report["examples"] if example["split"] == split]


def numbered(count, word="row"):
    return [{"text": f"{word} {index}"} for index in range(count)]


@pytest.mark.parametrize(("count", "held"), [(31, 0), (32, 4), (130, 16), (400, 20), (2700, 128)])
def test_rows_held_out(model, count, held):
    report = dry_run(model, jsonl(numbered(count)))
    assert len(texts(report, "eval")) == held
    assert len({example["text"] for example in report["examples"]}) == len(report["examples"]) == count


def test_the_seed_chooses_them(model):
    data = jsonl(numbered(50))
    first, again, other = (texts(dry_run(model, data, "--seed", seed), "eval") for seed in (1, 1, 2))
    assert first == again != other
    assert not texts(dry_run(model, data, "--no-evaluate"), "eval")


def kinds(report):
    return [{text.split()[0] for text in texts(report, split)} for split in ("train", "eval")]


def test_the_order_of_sources_for_the_evaluation(model):
    for name, count in {"train": 40, "val": 15, "test": 16}.items():
        jsonl(numbered(count, name), f"data/{name}.jsonl")
    assert kinds(dry_run(model, "data")) == [{"train"}, {"test"}]
    assert kinds(dry_run(model, "data/train.jsonl", "data/val.jsonl")) == [{"train"}, {"train"}]
    assert kinds(dry_run(model, "data", "--eval-split", "val")) == [{"train"}, {"val"}]
    assert kinds(dry_run(model, "data", "--eval-data", jsonl(numbered(2, "own")))) == [{"train"}, {"own"}]
    assert kinds(dry_run(model, "data/test.jsonl")) == [{"test"}, set()]
    assert "has no split 'dev'. Name one of test, train, val" in refusal(model, "data", "--eval-split", "dev")


@pytest.mark.parametrize(
    "name",
    ["faq_test", "test_data", "dev", "test_sft-00000-of-00001", "testSet", "Validation (1)", "hold-out", "eval/a"],
)
def test_a_file_that_is_named_as_test_data_is_not_trained_on(model, name):
    jsonl(numbered(20, "held"), f"data/{name}.jsonl")
    assert "has only" in refusal(model, "data")
    for other in ("latest", "devices", "contest"):
        jsonl(numbered(3, "train"), f"data/{other}.jsonl")
    report = dry_run(model, "data")
    assert (kinds(report), report["rows"]["train"]) == ([{"train"}, {"held"}], 9)


def test_evaluation_data_inside_the_training_folder_is_not_trained_on(model):
    jsonl(numbered(5, "train"), "data/a.jsonl")
    assert kinds(dry_run(model, "data", "--eval-data", jsonl(numbered(5, "own"), "data/extra.jsonl"))) == [
        {"train"},
        {"own"},
    ]


def test_held_out_rows_have_no_duplicate_among_the_training_rows(model):
    rows = [{"text": spelt} for row in numbered(50) for spelt in (row["text"], row["text"], row["text"].upper() + " ")]
    report = dry_run(model, jsonl(rows))
    train, held = ({text.lower().replace(" ", "") for text in texts(report, split)} for split in ("train", "eval"))
    assert (len(train), len(held), train & held) == (44, 6, set())
    assert "6 duplicates of those left out" in report["said"]


def test_overlap_with_the_evaluation_data_is_reported(model):
    report = dry_run(model, jsonl(numbered(10)), "--eval-data", jsonl(numbered(14)[7:], "own.jsonl"))
    assert (report["rows"]["eval_overlap"], "3 of its 7 rows are trained on too" in report["said"]) == (3, True)


def test_a_folder_s_other_files_are_read_or_named(model):
    jsonl(numbered(2), "data/a.jsonl")
    for name in ("notes.md", "README.md", "paper.pdf"):
        Path("data", name).write_text(f"{name} says so")
    report = dry_run(model, "data")
    assert kinds(report)[0] == {"row", "notes.md"}
    assert re.search("not read as data: data.README.md, data.paper.pdf", report["said"])


def test_a_hub_dataset_with_subsets_and_splits(model, monkeypatch, tmp_path):
    """The real `load_dataset` reads a folder that is laid out as on the Hub."""
    for name in ("a/train", "b/train", "b/validation"):
        jsonl(numbered(20, name), f"repository/{name}.jsonl")
    subsets = [{"config_name": name, "data_dir": name} for name in "ab"]
    Path("repository/README.md").write_text(f"---\nconfigs: {json.dumps(subsets)}\n---\n")
    load = datasets.load_dataset

    def from_folder(name, *args, **kwargs):
        return load({"someone/rows": "repository"}[name], *args, cache_dir=str(tmp_path / "cache"), **kwargs)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    assert kinds(dry_run(model, "someone/rows", "--subset", "b")) == [{"b/train"}, {"b/validation"}]
    assert len(texts(dry_run(model, "someone/rows", "--subset", "a", "--split", "train[:7]"), "train")) == 7
    assert "can't be loaded as a dataset" in command_error(model, "someone/rows", "--subset", "c")


def command_error(*arguments):
    status, _, errors = jobs.command(*arguments, "--dry-run")
    assert status == 2
    return errors


def test_the_plan_is_the_loops(model):
    data = jsonl(sums(45))
    for more in ({"epochs": 1.5}, {"epochs": 2, "packing": True, "max_length": 200}):
        flags = [
            part for key, value in more.items() for part in (f"--{key.replace('_', '-')}", value) if part is not True
        ]
        plan = dry_run(model, data, "--batch-size", 2, "--gradient-accumulation-steps", 2, *flags)["plan"]
        last = jobs.finished(jobs.config(model, data, output_dir=f"out{len(more)}", **more))[-1]
        assert plan["steps"] == last.total_steps == last.step


def test_a_dry_run_loads_no_weights_and_writes_nothing(tmp_path):
    folder = jobs.save_language_model(tmp_path / "model")
    Path(folder, "model.safetensors").unlink()
    status, out, _ = jobs.command(folder, jsonl(sums(3)), "--dry-run")
    assert (status, sorted(path.name for path in tmp_path.iterdir())) == (0, ["model", "rows.jsonl"])
    assert re.search(r"assistant\n\[\[It is \d+!+<\|end\|>\]\]", out)
    assert re.search("Format +question/answer", out)


def test_the_ways_to_give_a_picture(vision_model):
    (row,) = jobs.drawn(1)
    url = "data:image/png;base64," + base64.b64encode(Path("0.png").read_bytes()).decode()
    answer = {"role": "assistant", "content": "A"}

    def asked(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": "Q"}]}, answer]

    rows = [
        {"image": row["image"], "question": "Q", "answer": "A"},
        {"images": [url], "messages": asked({"type": "image"})},
        {"messages": asked({"type": "image_url", "image_url": {"url": url}})},
        {"image": "0.png", "conversations": [{"from": "human", "value": "<image>\nQ"}, answer]},
    ]
    for each in rows:
        report = dry_run(vision_model, jsonl([each]))
        assert (only(report), report["examples"][0]["images"]) == (written([("user", "<image>Q"), PAIR[1]]), 1)
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])})
    stored = datasets.Dataset.from_dict({"image": [{"bytes": Path("0.png").read_bytes()}], "label": [1]}, features)
    stored.to_parquet("a.parquet")
    stored.save_to_disk("saved")
    for data in ("a.parquet", "saved"):
        report = dry_run(vision_model, data, "--columns", "text=label")
        assert only(report) == written([("user", "<image>Describe this image."), ("assistant", "dog")])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("none.png", "there is no picture"),
        ("rows.jsonl", "can't be read as PNG"),
        ("http://x.invalid/a", "not fetched"),
    ],
)
def test_a_picture_that_is_not_there(vision_model, image, message):
    assert re.search(f"line 1: .*{message}", refusal(vision_model, jsonl([{"image": image, "text": "a"}])))


def test_pictures_and_a_model_that_takes_none(model):
    data = jsonl(jobs.drawn(1))
    assert "the model takes none" in refusal(model, data)
    assert dry_run(model, data, "--columns", "image=")["examples"][0]["images"] == 0


def test_models_that_are_refused(tmp_path):
    transformers.T5Config().save_pretrained("t5")
    assert "not a causal language or vision-language model" in refusal("t5", jsonl(sums(1)))
    assert "can't be loaded" in command_error(tmp_path / "none", "rows.jsonl")
