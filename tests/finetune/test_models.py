"""What is trained, with which gradient, and what is written."""

import json
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from looptrainer.finetune import _base
from looptrainer.finetune._data.collators import text_batch
from tests.harness import jobs
from tests.harness.architectures import messages, path_of
from tests.harness.jobs import config, finished, jsonl, same_weights, stop_at, sums, weights

SGD = {"optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "evaluate": False}
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
IDS = torch.arange(40, 60)[None]


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def in_4_bits(folder):
    rounding = transformers.BitsAndBytesConfig(**FOUR_BITS)
    model = loaded(folder, quantization_config=rounding, device_map={"": "cpu"}, dtype=torch.float32)
    return model.train()  # In evaluation bitsandbytes may compute in bf16.


def distance(first, second):
    first, second = first(IDS).logits, second(IDS).logits
    return ((first - second).norm() / second.norm()).item()


def evaluations(seen):
    return list(dict.fromkeys(each.eval_loss for each in seen if each.eval_loss is not None))


def plain_step(model, rows, encode):
    """One step of SGD on the mean loss of the answers' tokens, a row at a time."""
    total = count = 0
    for row in rows:
        # There is a token for each character, then <|end|> and a line end.
        inputs, answer = encode(row), len(row["answer"]) + 1
        logits = model(**inputs).logits[0, -answer - 2 : -2]
        total += torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, -answer - 1 : -1], reduction="sum")
        count += answer
    (total / count).backward()
    return torch.cat([torch.zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in model.parameters()])


def assert_stepped(before, after, gradient):
    moved = torch.cat([(old - new).flatten() for old, new in zip(before.parameters(), after.parameters(), strict=True)])
    assert (moved - gradient).norm() < 1e-4 * gradient.norm()


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({}, "flat"),
        ({"unpad": False}, None),
        ({"activation_checkpointing": True}, "flat"),
        ({"packing": True, "max_length": 130}, None),
    ],
)
def test_the_gradient_is_a_plain_loops(model, settings, path):
    rows, words, before = sums(7), transformers.AutoTokenizer.from_pretrained(model), loaded(model)
    with messages() as said:
        last = finished(config(model, jsonl(rows), method="full", gradient_accumulation_steps=4, **SGD, **settings))[-1]

    def encode(row):
        turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        return words.apply_chat_template(turns, return_dict=True, return_tensors="pt")

    assert_stepped(before, loaded("out"), plain_step(before, rows, encode))
    assert (path_of(said) if said else None) == path
    assert last.tokens == sum(encode(row)["input_ids"].numel() for row in rows)


def test_with_pictures_too(vision_model):
    rows = [row | {"question": "What?" * index} for index, row in enumerate(jobs.drawn(4), 1)]
    rows[1]["image"], rows[2]["image"] = None, ["0.png", "3.png"]
    load, processor = transformers.AutoModelForImageTextToText, transformers.AutoProcessor.from_pretrained(vision_model)
    finished(config(vision_model, jsonl(rows), method="full", **SGD))

    def encode(row):
        images = [row["image"]] if isinstance(row["image"], str) else row["image"] or []
        asked = [*({"type": "image", "path": path} for path in images), {"type": "text", "text": row["question"]}]
        answer = [{"type": "text", "text": row["answer"]}]
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        return processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")

    before = load.from_pretrained(vision_model)
    assert_stepped(before, load.from_pretrained("out"), plain_step(before, rows, encode))


def test_packing_is_refused_where_examples_would_mix(tmp_path):
    leaky = jobs.save_language_model(tmp_path / "m", "lfm2", layer_types=["conv"], num_key_value_heads=2)
    with pytest.raises(ValueError, match="packed examples would see each other"):
        finished(config(leaky, packing=True))


def test_the_adapter_and_the_merged_model_load_and_agree(model):
    settings = {"lora_rank": 4, "lora_alpha": 3, "use_rslora": True, "target_modules": ["q_proj", "up_proj"]}
    finished(config(model, **settings))
    finished(config(model, output_dir="merged", merge=True, **settings))
    adapted, merged = peft.AutoPeftModelForCausalLM.from_pretrained("out"), loaded("merged")
    own = adapted.peft_config["default"]
    assert (own.r, own.lora_alpha, own.use_rslora, own.target_modules) == (4, 3, True, {"q_proj", "up_proj"})
    assert distance(adapted, merged) < 1e-5 < 1e-2 < distance(merged, loaded(model))
    words = transformers.AutoTokenizer.from_pretrained("merged")
    assert (words.chat_template, merged.config.use_cache) == (jobs.CHAT, True)
    assert words.convert_tokens_to_ids("<|end|>") in merged.generation_config.eos_token_id
    assert merged.generate(IDS, max_new_tokens=2).shape[1] > IDS.shape[1]


@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"method": "full", "precision": "bf16"}, {}])
def test_gpt2_learns_in_either_precision(tmp_path, settings):
    gpt2 = jobs.save_language_model(tmp_path / "m", "gpt2", template=None)
    first, last = evaluations(finished(config(gpt2, **settings)))
    assert last < first
    assert "### User" not in Path(gpt2, "tokenizer_config.json").read_text()
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template.startswith("{% for turn")


def test_4_bits_learn_resume_exactly_and_merge(model):
    first, last = evaluations(finished(config(model, load_in_4bit=True)))
    assert last < first
    finished(config(model, load_in_4bit=True, output_dir="parted"), stop_at(2))
    finished(config(model, load_in_4bit=True, output_dir="parted"))
    assert same_weights("out", "parted")
    finished(config(model, load_in_4bit=True, output_dir="parted", merge=True))
    assert "quantization_config" not in json.loads(Path("parted/merged/config.json").read_text())
    assert distance(loaded("parted/merged"), peft.PeftModel.from_pretrained(in_4_bits(model), "out").train()) < 1e-4


def test_loftq_makes_up_for_the_rounding(model):
    finished(config(model, load_in_4bit=True, use_loftq=True, lora_rank=64, **SGD | {"learning_rate": 1e-12}))
    adapted = peft.PeftModel.from_pretrained(in_4_bits(model), "out").train()
    assert distance(adapted, loaded(model)) < 1e-4 < 1e-2 < distance(in_4_bits(model), loaded(model))


def places(names):
    return {("language" if "text_model" in n else "vision", "attention" if "attn" in n else "mlp") for n in names}


@pytest.mark.parametrize(
    ("off", "expected"),
    [
        ([], {(part, kind) for part in ("vision", "language") for kind in ("attention", "mlp")}),
        (["vision"], {("language", "attention"), ("language", "mlp")}),
        (["language", "mlp"], {("vision", "attention")}),
        (["attention"], {("vision", "mlp"), ("language", "mlp")}),
    ],
)
def test_the_layers_of_a_vision_model(vision_model, off, expected):
    switches = {f"tune_{name}": False for name in off}
    first, last = evaluations(finished(config(vision_model, jsonl(jobs.drawn(32)), **switches)))
    assert last < first
    assert places(name for name, value in weights("out").items() if "lora_B" in name and value.any()) == expected
    base = transformers.AutoModelForImageTextToText.from_pretrained(vision_model)
    assert (
        distance(peft.PeftModel.from_pretrained(base, "out"), base.from_pretrained(vision_model)) or "language" in off
    )
    assert transformers.AutoProcessor.from_pretrained("out").image_seq_len == 4


def test_full_training_can_leave_the_image_encoder_alone(vision_model):
    finished(config(vision_model, jsonl(jobs.drawn(4)), method="full", tune_vision=False, **SGD))
    before, after = weights(vision_model), weights("out")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "text_model" in name or "lm_head" in name}


def test_a_wrong_layer_or_optimizer(model):
    with pytest.raises(ValueError, match=r"target_modules has 'qproj'.*Did you mean 'q_proj'"):
        finished(config(model, target_modules=["v_proj", "qproj"]))
    with pytest.raises(ValueError, match="Did you mean 'adafactor'"):
        finished(config(model, optimizer="adafator"))


def test_a_collator_of_ones_own(vision_model):
    seen = []

    def collate(examples):
        seen.extend(examples)
        return text_batch([{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * len(examples), 0)

    assert finished(config(vision_model, jsonl(jobs.drawn(4)), data_collator=collate, **SGD))[-1].tokens == 12
    assert (seen[0]["images"][0].size, seen[0]["messages"][0]["content"][0]) == ((64, 64), {"type": "image"})


def test_remote_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = Path(jobs.save_language_model(tmp_path / "own"))
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.OwnForCausalLM"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(ValueError, match="set trust_remote_code"):
        finished(config(folder))
    assert not Path("ran").exists()
    assert finished(config(folder, trust_remote_code=True))[-1].state == "completed"
    assert Path("ran").exists()


def test_trackers_get_the_losses_and_tokens_are_written_nowhere(model, tmp_path, monkeypatch, capfd):
    secrets = {"hub_token": "hf_" + "s3cr3t" * 6, "wandb_token": "5ec2e7ab" * 5}
    for name in ("HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    asked, find, environments = [], _base.cached_file, []
    monkeypatch.setattr(_base, "cached_file", lambda *args, **kwargs: asked.append(kwargs) or find(*args, **kwargs))
    settings = config(model, report_to=["tensorboard", "wandb"], **secrets)
    with jobs.everything_logged() as log:
        seen = finished(settings, lambda job, progress: environments.append(dict(os.environ)))
    assert asked[0]["token"] == secrets["hub_token"]
    losses = [event.value for event in EventAccumulator("out/tensorboard").Reload().Scalars("train/loss")]
    assert (len(losses), losses[-1]) == (6, pytest.approx(seen[-1].loss))
    (record,) = Path("out/wandb").glob("offline*/*.wandb")
    assert b"train/loss" in record.read_bytes()
    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    everything = files + repr([settings, seen, environments, log.getvalue(), capfd.readouterr()]).encode()
    assert [secret for secret in secrets.values() if secret.encode() in everything] == []


def test_a_token_in_an_error_is_blanked(model, monkeypatch):
    def refuse(self):
        raise RuntimeError("Invalid header: Bearer hf_s3cr3t")

    monkeypatch.setattr(_base.PretrainedSource, "_download", refuse)
    seen = []
    with pytest.raises(RuntimeError, match=r"Bearer \*\*\*$"):
        finished(config(model, hub_token="hf_" + "s3cr3t"), lambda job, progress: seen.append(progress))
    assert "Bearer ***" in seen[-1].message
