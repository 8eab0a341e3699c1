"""`chat`, `evaluate` and `export`, and the model card."""

import base64
import http.server
import io
import json
import math
import shutil
import threading
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers

from tests.harness import jobs
from tests.harness.case import isolated
from tests.harness.jobs import command, config, finished, jsonl

SYSTEM = "Say the private word."
ROWS = [{"question": f"{word * 3} {index}", "answer": f"{word}!"} for index in range(30) for word in "ab"]


@pytest.fixture(scope="module")
def first_run(model, tmp_path_factory):
    home = tmp_path_factory.mktemp("trained")
    data = jsonl(ROWS, home / "secret-place" / "words.jsonl")
    settings = {"max_steps": 60, "eval_steps": 30, "batch_size": 4, "gradient_accumulation_steps": 1, "cache": False}
    with isolated():
        finished(config(model, data, output_dir=home / "out", system_prompt=SYSTEM, hub_token="hf_hidden", **settings))
    data.unlink()
    return home / "out"


@pytest.fixture
def run(first_run):
    """It has been moved, and its data is gone."""
    return shutil.copytree(first_run, "out")


def done(name, *arguments):
    status, out, errors = command(*arguments, name=name)
    assert status == 0, errors
    return out


def refused(name, *arguments):
    status, out, errors = command(*arguments, name=name)
    assert (status, out) == (2, ""), errors
    return errors


def chat(monkeypatch, text, *arguments):
    monkeypatch.setattr("sys.stdin", io.StringIO(text))
    return done("chat", *arguments).splitlines()


def prompt_of(question):
    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    return jobs.tokenizer()(jobs.tokenizer().apply_chat_template(turns, add_generation_prompt=True, tokenize=False))


@pytest.mark.parametrize("part", ["", "checkpoint-60"])
def test_chat_answers_each_piped_line_as_it_was_trained(run, part, monkeypatch):
    prompts, generate = [], transformers.LlamaForCausalLM.generate
    monkeypatch.setattr(
        transformers.LlamaForCausalLM,
        "generate",
        lambda self, **inputs: (prompts.extend(inputs["input_ids"].tolist()), generate(self, **inputs))[1],
    )
    assert chat(monkeypatch, "aaa 1\r\n\nbbb 2", Path(run, part)) == ["a!", "b!"]
    assert prompts == [prompt_of(each).input_ids for each in ("aaa 1", "bbb 2")]


def test_a_temperature_draws_other_answers(run, monkeypatch):
    assert len(set(chat(monkeypatch, "aaa 1\n" * 4, run, "--temperature", 50, "--max-tokens", 4))) > 1


def test_typed_lines_are_one_chat_until_it_is_cleared(run, monkeypatch):
    lengths, generate = [], transformers.LlamaForCausalLM.generate
    monkeypatch.setattr(
        transformers.LlamaForCausalLM,
        "generate",
        lambda self, **inputs: (lengths.append(inputs["input_ids"].shape[1]), generate(self, **inputs))[1],
    )
    typed = io.StringIO(f"aaa 1\nbbb 2\n/clear\n{'x' * 600}\nbbb 2\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    status, _, errors = command(run, "--max-tokens", 4, name="chat")
    assert (status, "leaves the model no room" in errors) == (0, True)
    assert lengths[0] == lengths[2] < lengths[1]


def test_evaluate_gives_plain_torch_s_losses(run, model):
    rows = [ROWS[0], ROWS[1], {"question": "aaa 4", "answer": "never"}]
    result = json.loads(done("evaluate", run, "--data", jsonl(rows), "--json"))
    for name, loaded in (
        ("base", transformers.AutoModelForCausalLM.from_pretrained(model)),
        ("tuned", peft.AutoPeftModelForCausalLM.from_pretrained(run)),
    ):
        losses = []
        for row in rows:
            prompt, answer = prompt_of(row["question"]).input_ids, jobs.tokenizer()(row["answer"] + "<|end|>").input_ids
            logits = loaded(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            losses += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none").tolist()
        assert result[name]["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert (result["base"]["exact_match"], result["tuned"]["exact_match"]) == (0, pytest.approx(2 / 3))
    assert [each["expected"] for each in result["answers"]] == ["a!", "b!", "never"]
    assert [each["prompt"] for each in result["answers"]] == [row["question"] for row in rows]


def test_evaluate_takes_the_held_out_rows_by_default(run):
    history = json.loads(Path(run, "checkpoint-60/trainer_state.json").read_text())["log_history"]
    losses = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    shown = done("evaluate", run)
    assert [
        each for each in (f"{losses[0]:.4f}", f"{min(losses):.4f}", "100.0%", "Expected") if each not in shown
    ] == []


def test_evaluate_takes_pictures_and_a_whole_model(vision_model):
    finished(config(vision_model, jsonl(jobs.drawn(34, 16)), method="full", max_steps=2, learning_rate=1e-3))
    result = json.loads(done("evaluate", "out", "--json", "--max-rows", 1))
    assert math.isfinite(result["base"]["loss"])
    assert result["tuned"]["loss"] < result["base"]["loss"]


def test_a_vision_model_whose_template_is_its_tokenizer_s_gets_the_same_prompts(vision_model):
    model = shutil.copytree(vision_model, "base")
    Path(model, "chat_template.jinja").unlink()
    settings = json.loads((path := Path(model, "tokenizer_config.json")).read_text())
    path.write_text(json.dumps(settings | {"chat_template": jobs.CHAT}))
    finished(config(model, jsonl(ROWS[:2]), max_steps=1))
    assert json.loads(done("evaluate", "out", "--data", "rows.jsonl", "--json"))["answers"][0]["expected"] == "a!"


def test_an_export_is_the_same_model_and_tells_nothing_private(run, model, first_run, monkeypatch):
    done("export", run)
    ids = torch.tensor([prompt_of("aaa 1").input_ids])
    merged = transformers.AutoModelForCausalLM.from_pretrained("out-merged")
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(run)
    assert torch.allclose(merged(input_ids=ids).logits, tuned(input_ids=ids).logits, atol=1e-4)
    assert chat(monkeypatch, "bbb 3", "out-merged") == ["b!"]
    everything = b"".join(path.read_bytes() for path in (*Path("out-merged").iterdir(), Path(run, "README.md")))
    private = [str(first_run.parent), str(Path(model).parent), "secret-place", "hf_hidden", "aaa 1"]
    assert [each for each in private if each.encode() in everything] == []
    card = Path("out-merged/README.md").read_text()
    assert [each for each in ("`words.jsonl`", "| Before training |", "| lora_rank | `16` |") if each not in card] == []
    assert SYSTEM not in card
    assert "not an empty folder" in refused("export", run)


def test_a_moved_base_model_can_be_named_and_another_is_refused(run, model, monkeypatch):
    settings = json.loads((path := Path(run, "adapter_config.json")).read_text())
    path.write_text(json.dumps(settings | {"base_model_name_or_path": str(Path("gone").resolve())}))
    assert "--base-model" in refused("export", run)
    other = jobs.save_language_model("other", initializer_range=0.2)
    assert "other weights" in refused("export", run, "--base-model", other)
    done("export", run, "--base-model", model, "--adapter")
    assert "other weights" in refused("chat", "out-adapter", "--base-model", other)
    assert chat(monkeypatch, "aaa 1", run, "--base-model", model) == ["a!"]


def test_a_run_that_was_cut_off_stands_for_its_last_checkpoint(model):
    finished(config(model, save_steps=2), jobs.stop_at(1))
    finished(config(model, save_steps=2), jobs.stop_at(5, save=False))
    done("export", "out", "--adapter")
    assert jobs.same_weights("out-adapter", "out/checkpoint-4")


def test_evaluate_reads_other_columns(run):
    data = jsonl([{"Frage": "aaa 1", "Antwort": "a!", "score": 1}])
    options = "--columns", "prompt=Frage", "completion=Antwort", "--ignore", "score", "--json"
    assert json.loads(done("evaluate", run, "--data", data, *options))["tuned"]["exact_match"] == 1


def test_a_wrong_folder_or_option_gets_the_nearest(run):
    assert "Did you mean 'out'" in refused("evaluate", "outt")
    Path("empty").mkdir()
    assert "no complete model" in refused("chat", "empty")
    assert "--push" in refused("export", run, "--public")


class Hub(http.server.BaseHTTPRequestHandler):
    """The few routes that an upload of small files takes."""

    def do_GET(self):
        self.reply(
            {
                "id": "me/words",
                "private": self.server.is_private,
                "siblings": [{"rfilename": name} for name in self.server.files],
            }
        )

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        url = f"{huggingface_hub.constants.ENDPOINT}/me/words"
        if self.path.endswith("/repos/create") and hub.is_private is None:
            asked = json.loads(body)
            hub.is_private = bool(asked.get("private") or asked.get("visibility") == "private")
        if "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
        names = [each["path"] for each in json.loads(body)["files"]] if "/preupload/" in self.path else []
        modes = [{"path": name, "uploadMode": "regular", "shouldIgnore": False} for name in names]
        self.reply({"url": url, "files": modes, "commitUrl": f"{url}/commit/abc", "commitOid": "abc"})

    def reply(self, value):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.is_private, server.files = None, {}
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        reset = getattr(huggingface_hub.utils, "reset_sessions", None) or huggingface_hub.close_session
        reset()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        reset()


def test_an_upload_is_private_and_only_made_when_asked(run, model, hub):
    done("export", run, "--adapter", "--output-dir", "local")
    assert (hub.is_private, hub.files) == (None, {})
    done("export", run, "--adapter", "--push", "me/words")
    assert hub.is_private is True
    assert hub.files.keys() == {each.name for each in Path("local").iterdir()}
    assert hub.files["adapter_model.safetensors"] == Path(run, "adapter_model.safetensors").read_bytes()
    assert str(Path(model).parent).encode() not in b"".join(hub.files.values())
    hub.files["notes.txt"] = b""
    done("export", run, "--push", "me/words")
    assert hub.files.keys() == {"notes.txt", *(each.name for each in Path("out-merged").iterdir())}


def test_a_public_repository_needs_public(run, hub):
    hub.is_private = False
    assert "is public" in refused("export", run, "--push", "me/words")
    assert not hub.files
    done("export", run, "--push", "me/words", "--public")
    assert "model.safetensors" in hub.files
