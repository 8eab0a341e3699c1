"""Tiny models in folders, and rows for them, as a fine-tuning job is given them."""

import contextlib
import io
import json
import logging
import random
from pathlib import Path

import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from looptrainer import cli
from looptrainer.finetune import FinetuneConfig, FinetuneJob

CHAT = (
    "{% for turn in messages %}<|start|>{{ turn.role }}\n{{ turn.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CHAT_WITH_PICTURES = CHAT.replace(
    "{{ turn.content }}",
    "{% for part in turn.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}",
)
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
COLOURS = {"red": (220, 30, 30), "green": (30, 160, 60), "blue": (30, 60, 220)}


def tokenizer(template=CHAT, special=("<|start|>", "<|end|>")):
    """A token for each byte, so that decoding loses nothing."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({sign: index for index, sign in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|eos|>", *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|eos|>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def text_settings(words):
    ends = {"eos_token_id": words.eos_token_id, "bos_token_id": None, "pad_token_id": words.pad_token_id}
    return {"vocab_size": len(words), "initializer_range": 0.1, "max_position_embeddings": 512, **ends, **SIZES}


def save_language_model(folder, kind="llama", template=CHAT, **settings):
    words = tokenizer(template)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **text_settings(words) | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def save_vision_model(folder):
    special = "<|start|>", "<|end|>", "<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"
    words = tokenizer(None, special)
    words.pad_token = words.eos_token
    words.save_pretrained(folder)
    sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}, "do_image_splitting": False}
    about = {"image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor"}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(about | sizes))
    Path(folder, "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    Path(folder, "chat_template.jinja").write_text(CHAT_WITH_PICTURES)
    torch.manual_seed(0)
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", **text_settings(words)},
        vision_config={"image_size": 16, "patch_size": 4, **SIZES},
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=words.pad_token_id,
        scale_factor=2,
    )
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


def sums(count):
    """Rows of uneven lengths."""
    dice = random.Random(0)
    terms = ([dice.randrange(30) for _ in range(dice.randint(2, 7))] for _ in range(count))
    return [
        {"question": " + ".join(map(str, each)), "answer": f"It is {sum(each)}" + "!" * len(each)} for each in terms
    ]


def drawn(count, size=64):
    """Rows that ask for the colour and shape in a picture, which is saved here."""
    dice, rows = random.Random(0), []
    for index in range(count):
        colour, shape = dice.choice(list(COLOURS)), dice.choice(["circle", "square"])
        image, corner = Image.new("RGB", (size, size), "white"), dice.randrange(size // 3)
        draw = ImageDraw.Draw(image)
        (draw.ellipse if shape == "circle" else draw.rectangle)(
            [corner] * 2 + [corner + size // 2] * 2, COLOURS[colour]
        )
        image.save(f"{index}.png")
        rows.append({"image": f"{index}.png", "question": "What is this?", "answer": f"shape={shape} colour={colour}"})
    return rows


def jsonl(rows, name="rows.jsonl"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def config(model, data=None, **settings):
    usual = {"output_dir": "out", "batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-2}
    length = {} if "epochs" in settings else {"max_steps": 6}
    return FinetuneConfig(model=model, data=data or jsonl(sums(40)), **usual | length | settings)


def finished(config, *callbacks):
    """Every snapshot of a job. A callback is given the job as well."""
    with FinetuneJob(config) as job:
        seen = []
        job.on_progress(seen.append)
        for callback in callbacks:
            job.on_progress(lambda progress, callback=callback: callback(job, progress))
        assert job.start().wait(3000) is seen[-1]
    return seen


def stop_at(step, save=True):
    return lambda job, progress: job.stop(save) if progress.step == step else None


def weights(folder):
    (file,) = Path(folder).glob("*model.safetensors")
    return load_file(file)


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def command(*arguments, name="finetune"):
    """The exit status, and what went to standard output and standard error."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        status = cli.main([name, *map(str, arguments)])
    return status, out.getvalue(), errors.getvalue()


def dry_run(*arguments):
    status, out, errors = command(*arguments, "--dry-run", "--json")
    assert status == 0, errors
    return json.loads(out) | {"said": errors}


def refusal(*arguments):
    status, out, errors = command(*arguments, "--dry-run", "--json")
    assert (status, out) == (2, ""), errors
    return errors.splitlines()[-1]


@contextlib.contextmanager
def everything_logged():
    """By any library, at any level."""
    handler, loggers = logging.StreamHandler(io.StringIO()), [logging.getLogger(n) for n in (None, "transformers")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
    try:
        yield handler.stream
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
