"""Train on the same rows under Trainer or TRL, the fastest alternatives, and `LoopOptions(unpad=True)`."""

import collections
import dataclasses
import importlib.util
import itertools
import json
import logging.handlers
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import _workloads as data
import psutil
import tokenizers
import torch
import transformers
from _contest import command_line, median, peak_memory, print_table, run_rounds
from _models import SHAPES
from peft import LoraConfig, get_peft_model

from looptrainer import LoopOptions, with_loop

CUDA, HAS_TRL = torch.cuda.is_available(), importlib.util.find_spec("trl") is not None


@dataclasses.dataclass(frozen=True)
class Workload:
    """One window, which every update trains on.

    `loss` is the model's, a user's own, or that of one of TRL's trainers.
    """

    rows: Callable
    batch_size: int
    accumulation: int
    loss: str = "model"
    lora: bool = True


WORKLOADS = {
    "system prompt": Workload(data.system_prompt, 4, 2),
    "turns": Workload(data.turns, 2, 3),
    "two-shot": Workload(data.two_shot, 4, 2),
    "instructions": Workload(data.instructions, 4, 4),
    "full fine-tuning": Workload(data.instructions, 4, 4, lora=False),
    "equal rows": Workload(data.equal_rows, 4, 2),
    "own loss": Workload(data.instructions, 4, 4, "own"),
    "GRPO": Workload(data.groups_of_eight, 4, 2, "GRPO"),
    "DPO": Workload(data.pairs, 2, 2, "DPO"),
    "reward": Workload(data.pairs, 2, 2, "reward"),
}
ALTERNATIVES = ("batch_rebalance", "padding_free")  # They are Trainer's and TRL's, and only for the model's own loss.


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        targets = torch.nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=-100).flatten()
        total = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets, label_smoothing=0.1, reduction="sum")
        return total / num_items_in_batch


def shortened(value):
    """For the first update, which only warms up."""
    if isinstance(value, str):
        return " ".join(shortened(value.split()))
    return value[-12 - len(value) % 8 :] if isinstance(value, list) else value


def word_tokenizer(size):
    """TRL's trainers take text. In this one, token 7 is the word w7."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(size)}, "w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(
        [tokenizers.AddedToken(f"w{token}", single_word=True) for token in (data.END, data.PADDING)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.pad_token, tokenizer.eos_token = f"w{data.PADDING}", f"w{data.END}"
    return tokenizer


def text(tokens):
    return "".join(f" w{token}" for token in tokens if token != data.END) + " "


def for_trl(loss, rows, records, tokenizer):
    """The trainer's class, its arguments' class, what is added to the trainer, and what to the arguments."""
    import trl
    from datasets import Dataset

    class GivenAnswers(trl.GRPOTrainer):
        """Generation is left out."""

        def _generate_single_turn(self, prompts, *args, **kwargs):
            return [answer if self.state.global_step else shortened(answer) for _, answer in rows], None, None

    # On a GPU, TRL scores only the labelled positions. Without this, its fallback for the CPU would flatter unpad.
    trl.trainer.utils._use_triton = lambda device: True
    parts, settings = {"processing_class": tokenizer}, {"max_length": None}
    if loss == "GRPO":
        classes, records = (GivenAnswers, trl.GRPOConfig), [{"prompt": text(prompt)} for prompt, _ in rows[::8]]
        parts["reward_funcs"] = lambda completions, **_: [len(each) % 7 / 7 for each in completions]
        settings = {"num_generations": 8, "max_completion_length": data.LONGEST, "shuffle_dataset": False}
    elif loss in ("DPO", "reward"):
        both = zip(rows[::2], rows[1::2], strict=True)
        records = [{"prompt": text(prompt), "chosen": text(a), "rejected": text(b)} for (prompt, a), (_, b) in both]
        classes = (trl.DPOTrainer, trl.DPOConfig) if loss == "DPO" else (trl.RewardTrainer, trl.RewardConfig)
    else:
        classes, settings = (trl.SFTTrainer, trl.SFTConfig), {**settings, "padding_free": True}
    # TRL checkpoints activations by default, which would slow it down.
    fields = {field.name for field in dataclasses.fields(classes[1])}
    name = "activation_checkpointing" if "activation_checkpointing" in fields else "gradient_checkpointing"
    return *classes, {**parts, "train_dataset": Dataset.from_list(records)}, {**settings, name: False}


def set_up(contender, loss, rows, tokenizer):
    """As `for_trl`, for any contender."""
    records = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in rows]
    if contender == "padding_free" or loss not in ("model", "own"):
        return for_trl(loss, rows, records, tokenizer)
    settings = {"train_sampling_strategy": contender if contender == "batch_rebalance" else "sequential"}
    parts = {"train_dataset": records, "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer)}
    return OwnLoss if loss == "own" else transformers.Trainer, transformers.TrainingArguments, parts, settings


def build_model(options, workload):
    kind = (
        transformers.AutoModelForSequenceClassification
        if workload.loss == "reward"
        else transformers.AutoModelForCausalLM
    )
    dtype = torch.bfloat16 if CUDA and workload.lora else torch.float32
    torch.manual_seed(0)
    config = SHAPES.get(options.model) or transformers.AutoConfig.from_pretrained(options.model)
    config.num_labels, config.pad_token_id = 1, data.PADDING
    if options.model in SHAPES:
        with torch.device("cuda" if CUDA else "cpu"):
            model = kind.from_config(config, dtype=dtype)
    else:
        model = kind.from_pretrained(options.model, config=config, dtype=dtype)
    task = "SEQ_CLS" if workload.loss == "reward" else "CAUSAL_LM"
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type=task)
    return get_peft_model(model, lora) if workload.lora else model


def clock():
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.ends = [clock()]

    def on_step_end(self, args, state, control, **kwargs):
        self.ends.append(clock())


class Profile(transformers.TrainerCallback):
    """Where the last update's time goes, on a CPU."""

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == state.max_steps - 1:
            self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]).__enter__()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == state.max_steps:
            self.profiler.__exit__(None, None, None)

    def shares(self):
        seconds = collections.Counter()
        for event in self.profiler.key_averages():
            is_product = event.key in ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm")
            kind = "products" if is_product else "attention" if "attention" in event.key else "the rest"
            seconds[kind] += event.self_cpu_time_total
        return {f"{kind}, %": 100 * seconds[kind] / seconds.total() for kind in ("products", "attention", "the rest")}


def floor(model, rows, loss):
    """Seconds for the matrix products that these rows can't do without, at the device's best rate for them."""
    head = model.get_output_embeddings()
    body = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear) and module is not head]
    uses = [(weight, data.distinct_tokens(rows)) for weight in body]
    uses += [(head.weight, sum(len(answer) for _, answer in rows))] if head else []
    # A frozen weight takes one product forward and one backward, a trained one a third, and DPO's reference one more.
    work = sum(2 * weight.numel() * tokens * (2 + (weight.requires_grad or loss == "DPO")) for weight, tokens in uses)
    weight = max(body, key=torch.numel).detach().to(torch.bfloat16 if CUDA else torch.float32)

    def rate(inputs):
        began = clock()
        for _ in range(4):
            inputs @ weight.T
        return 8 * len(inputs) * weight.numel() / (clock() - began)

    trials = (torch.randn(count, weight.shape[1]).to(weight) for count in (256, 1024, 4096))
    return work / max(statistics.median(map(rate, [each] * 5)) for each in trials)


def texts_for(options, model):
    if options.data:
        return data.real_texts(options.data, transformers.AutoTokenizer.from_pretrained(options.model))
    return data.made_up_texts(model.config.vocab_size)


def build_trainer(options, contender, workload, folder, warms_up=True):
    model, size = build_model(options, workload), workload.batch_size * options.scale
    rows = workload.rows(texts_for(options, model), size * workload.accumulation)
    kind, arguments, parts, settings = set_up(contender, workload.loss, rows, word_tokenizer(model.config.vocab_size))
    if contender in ("unpad", "loop"):
        kind, parts = with_loop(kind), {**parts, "loop_options": LoopOptions(unpad=contender == "unpad")}
    args = arguments(
        folder,
        max_steps=1 + options.updates + options.profile,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=workload.accumulation,
        learning_rate=2e-4 if workload.lora else 2e-5,
        lr_scheduler_type="constant",
        bf16=CUDA,
        dataloader_pin_memory=CUDA,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    trainer = kind(model=model, args=args, **parts)
    collate, calls = trainer.data_collator, itertools.count()

    def short_at_first(batch):
        is_first = next(calls) < workload.accumulation
        return collate([{key: shortened(each) for key, each in row.items()} for row in batch] if is_first else batch)

    trainer.data_collator = short_at_first if warms_up else collate
    return trainer, rows


def measure(options, contender, workload):
    with tempfile.TemporaryDirectory() as folder:
        trainer, rows = build_trainer(options, contender, workload, folder)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(timer := Clock())
        loaded = (torch.cuda.memory_allocated() if CUDA else psutil.Process().memory_info().rss) / 1e9
        if CUDA:
            torch.cuda.reset_peak_memory_stats()
        logger = logging.getLogger("looptrainer")
        logger.addHandler(said := logging.handlers.BufferingHandler(100))
        if profile := Profile() if options.profile else None:
            trainer.add_callback(profile)
        trainer.train()
    first, *seconds = (end - start for start, end in itertools.pairwise(timer.ends))
    return {
        "seconds": statistics.median(seconds[: options.updates]),
        **(profile.shares() if profile else {}),
        "GB above the model": (torch.cuda.max_memory_allocated() / 1e9 if CUDA else peak_memory()) - loaded,
        "last loss": trainer.state.log_history[-2]["loss"],
        "warm-up": first,
        "warnings": [record.getMessage() for record in said.buffer if "unpad" in record.getMessage()],
        "tokens": data.padded_tokens(rows, len(rows) // workload.accumulation) / data.distinct_tokens(rows),
        "floor": floor(trainer.model, rows, workload.loss),
    }


def main():
    parser = command_line(__doc__)
    parser.add_argument("--data", type=Path, help=f"the folder of {', '.join(data.FILES)} (default: made-up tokens)")
    parser.add_argument("--model", default="1B" if CUDA else "135M", help=f"one on the Hub, or {', '.join(SHAPES)}")
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--updates", type=int, default=6 if CUDA else 2, help="those that are timed")
    parser.add_argument("--scale", type=int, default=2 if CUDA else 1, help="multiplies each batch size")
    parser.add_argument("--without", nargs="+", default=[], choices=ALTERNATIVES)
    parser.add_argument("--profile", action="store_true", help="profile one more update on the CPU")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the speeds")
    options = parser.parse_args()
    if options.data and options.model in SHAPES:
        sys.exit("Real data needs a model with a tokenizer, such as --model HuggingFaceTB/SmolLM2-135M.")
    if options.data and (missing := [name for name in data.FILES if not (options.data / name).is_file()]):
        sys.exit(f"{options.data} has no {' or '.join(missing)}. docs/benchmarks.md says where to get the data.")
    if options.only:
        print(json.dumps(measure(options, options.only, WORKLOADS[options.workload[0]])))
        return
    device = f"{torch.cuda.get_device_name()}, bf16" if CUDA else f"{torch.get_num_threads()} CPU cores, fp32"
    results, options.without = {}, [*options.without, *["padding_free"] * (not HAS_TRL)]
    for name in options.workload:
        if WORKLOADS[name].loss not in ("model", "own") and not HAS_TRL:
            print(f"\n{name} is left out, as TRL is not installed.")
            continue
        others = [each for each in ALTERNATIVES if each not in options.without and WORKLOADS[name].loss == "model"]
        results[name] = runs = run_rounds(["plain", *others, "unpad"], options.rounds, "--workload", name)
        least = statistics.median([run.pop("floor") for each in runs.values() for run in each])
        tokens = max(run.pop("tokens") for each in runs.values() for run in each)
        warnings = {message for each in runs.values() for run in each for message in run.pop("warnings")}
        print(f"\n{name}, {options.model}, {device}\n")
        print_table(runs, digits=3)
        ours = median(runs["unpad"], "seconds")
        print(f"\nunpad is {median(runs['plain'], 'seconds') / ours:.2f} times as fast. ", end="")
        print(f"The padded batches have {tokens:.2f} times the window's distinct tokens. ", end="")
        print(f"The floor is {least:.3f} s, {least / ours:.0%} of its time.", *warnings, flush=True)
        if options.chart:
            from _chart import draw

            draw(results, f"{options.model.split('/')[-1]}, on {device}", options.chart)


if __name__ == "__main__":
    main()
