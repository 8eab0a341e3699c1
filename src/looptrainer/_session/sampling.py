"""Generate answers from the live weights, with the log-probabilities that `forward` would give them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from looptrainer import compat
from looptrainer._session.logprobs import of_targets
from looptrainer._utils.batches import IGNORED
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.models import can_generate, core_model, end_tokens, uncompiled
from looptrainer._utils.modules import evaluating

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One answer to a prompt.

    Attributes:
        prompt_tokens: The prompt's ids.
        tokens: The answer's ids, with the token that ended it.
        text: The answer without special tokens, or `None` if the trainer has no tokenizer.
        logprobs: Of each of `tokens` under the model, whatever the temperature, `top_p` and `top_k` were.
        finished: It ended by itself, and was not cut off at `max_tokens`.
    """

    prompt_tokens: list[int]
    tokens: list[int]
    text: str | None
    logprobs: torch.Tensor = field(compare=False)
    finished: bool

    def row(self, **columns: Any) -> dict[str, Any]:
        """Make a row to train on, in which only the answer has labels.

        Args:
            **columns: More columns, such as `advantages`.

        Returns:
            A dict with `input_ids`, `labels`, `old_logprobs` and those columns.
        """
        labels = [IGNORED] * len(self.prompt_tokens) + self.tokens
        return {
            "input_ids": self.prompt_tokens + self.tokens,
            "labels": labels,
            "old_logprobs": self.logprobs,
            **columns,
        }


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `TrainingSession.sample`."""

    num_samples: int
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int | None
    stop: Sequence[int | str]
    batch_size: int

    def __post_init__(self) -> None:
        for name in ("num_samples", "max_tokens", "batch_size", *["top_k"] * (self.top_k is not None)):
            if type(getattr(self, name)) is not int or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a whole number above 0, not {getattr(self, name)!r}.")
        if not isinstance(self.temperature, (int, float)) or not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {self.temperature!r}.")
        if not isinstance(self.top_p, (int, float)) or not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        if not isinstance(self.stop, (list, tuple)) or not all(type(x) in (int, str) and x != "" for x in self.stop):
            raise ValueError(f"stop must be a list of texts and token ids, not {self.stop!r}.")


class _Chooser:
    """A logits processor that draws each token itself, and leaves `generate` no other choice.

    Each answer has its own random numbers, so it doesn't depend on the other prompts or on the batch size.
    """

    def __init__(self, settings: Settings, draws: torch.Tensor, ends: set[int], tokenizer: Any) -> None:
        self._settings, self._draws, self._ends, self._tokenizer = settings, draws, ends, tokenizer
        self._texts = [each for each in settings.stop if isinstance(each, str)]
        self._filters = LogitsProcessorList([TopKLogitsWarper(settings.top_k)] if settings.top_k else [])
        self._filters += [TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []
        self.tokens: list[list[int]] = [[] for _ in draws]
        self.logprobs: list[torch.Tensor] = []
        self.finished = [False] * len(draws)

    def __call__(self, ids: Any, logits: Any) -> torch.Tensor:
        if not logits.amax(1).isfinite().all():
            raise RuntimeError("The model's logits are not finite. Load a saved state, and lower the learning rate.")
        chosen = logits.argmax(1)
        if self._settings.temperature:
            totals = self._filters(ids, logits.float() / self._settings.temperature).softmax(1).cumsum(1)
            points = self._draws[:, len(self.logprobs), None].to(totals) * totals[:, -1:]
            chosen = torch.searchsorted(totals, points, right=True)[:, 0].clamp(max=totals.shape[1] - 1)
        self.logprobs.append(of_targets(logits, chosen))
        for number, token in enumerate(chosen.tolist()):
            if not self.finished[number]:
                self.tokens[number].append(token)
                self.finished[number] = token in self._ends or self._has_stop_text(self.tokens[number])
        return torch.full_like(logits, -math.inf).scatter_(1, chosen[:, None], 0)

    def _has_stop_text(self, tokens: list[int]) -> bool:
        return any(text in self._tokenizer.decode(tokens[-len(text.encode()) - 1 :]) for text in self._texts)

    def all_finished(self, ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """A stopping criterion."""
        return compat.stop_signal(ids, all(self.finished))


def _tokens_of(number: int, prompt: Any, tokenizer: Any, vocabulary: int) -> list[int]:
    is_chat = isinstance(prompt, (list, tuple)) and bool(prompt) and isinstance(prompt[0], Mapping)
    if isinstance(prompt, str) or is_chat:
        if tokenizer is None:
            raise ValueError("Prompts of text need a tokenizer. Give the trainer one, as processing_class.")
        text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False) if is_chat else prompt
        prompt = tokenizer(text, add_special_tokens=not is_chat)["input_ids"]
    tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not (
        isinstance(tokens, (list, tuple)) and tokens and all(type(x) is int and 0 <= x < vocabulary for x in tokens)
    ):
        raise ValueError(
            f"Prompt {number} must be a text, a list of chat messages or a list of the model's token ids, which are "
            f"below {vocabulary}, and not be empty. It is {prompt!r:.60}. Put even one prompt into a list."
        )
    return list(tokens)


class Sampler:
    """For one call. Every process must make it, each with prompts of its own."""

    def __init__(self, trainer: LoopTrainer, settings: Settings) -> None:
        self._trainer, self._settings, self._ranks = trainer, settings, Collectives(trainer.accelerator)
        self._model, self._core, self._tokenizer = (
            uncompiled(trainer.model),
            core_model(trainer),
            compat.tokenizer(trainer),
        )
        if not (can_generate(self._core) and compat.predicts_next_token(trainer)):
            raise ValueError(f"sample() needs a causal language model, and a {type(self._core).__name__} is none.")
        if self._tokenizer is None and any(isinstance(each, str) for each in settings.stop):
            raise ValueError("A text in stop needs a tokenizer. Give the trainer one, as processing_class.")
        stops = {token for token in settings.stop if isinstance(token, int)}
        self._ends = end_tokens(self._core.generation_config, self._tokenizer) | stops

    def _tokenized(self, prompts: Any) -> list[list[int]]:
        if isinstance(prompts, (str, Mapping)) or not hasattr(prompts, "__iter__"):
            raise TypeError(f"prompts must be a list of prompts, not {prompts!r:.60}. Put even one into a list.")
        vocabulary = getattr(self._core.get_input_embeddings(), "num_embeddings", math.inf)
        found = [_tokens_of(*each, self._tokenizer, vocabulary) for each in enumerate(prompts)]  # type: ignore[arg-type,unused-ignore]
        limit, longest = getattr(self._core.config, "max_position_embeddings", None), max(map(len, found), default=0)
        if limit and longest + self._settings.max_tokens > limit:
            raise ValueError(
                f"A prompt of {longest} tokens and max_tokens={self._settings.max_tokens} exceed the model's "
                f"{limit} positions. Lower max_tokens, or shorten the prompt."
            )
        return found

    def sample(self, prompts: Any) -> list[list[Sample]]:
        settings, tokens = self._settings, list[list[int]]()

        def read() -> tuple[int, int]:
            tokens.extend(self._tokenized(prompts))
            return len(tokens) * settings.num_samples, int(torch.randint(2**62, ()))

        counts, seeds = zip(*self._ranks.run_and_gather(read), strict=True)
        if not any(counts):
            raise ValueError("There are no prompts.")
        # The numbers are drawn for the answers of all processes, as one process with all prompts would draw them.
        draws = torch.rand(sum(counts), settings.max_tokens, generator=torch.Generator().manual_seed(seeds[0]))
        draws = draws[sum(counts[: self._trainer.args.process_index]) :]
        wanted = [each for each in tokens for _ in range(settings.num_samples)]
        batches, found = self._batches(wanted), dict[int, Sample]()
        # Under FSDP every process takes part in each forward pass.
        rounds = max(self._ranks.gather(len(batches))) if self._trainer.is_fsdp_enabled else len(batches)
        for numbers in batches:
            samples = self._generated([wanted[each] for each in numbers], draws[numbers])
            found.update(zip(numbers, samples, strict=True))
        for _ in range(rounds - len(batches)):
            self._generated([[0]], torch.zeros(1, settings.max_tokens))
        starts = range(0, len(wanted), settings.num_samples)
        return [[found[start + number] for number in range(settings.num_samples)] for start in starts]

    def _batches(self, prompts: list[list[int]]) -> list[list[int]]:
        """The prompts' numbers. Padding would come between a soft prompt and the text, so there a batch has none."""
        size, configs = self._settings.batch_size, getattr(self._model, "peft_config", {}).values()
        has_soft_prompt = any(getattr(each, "is_prompt_learning", False) for each in configs)
        order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
        groups = [list(each) for _, each in groupby(order, lambda number: has_soft_prompt and len(prompts[number]))]
        return [group[start : start + size] for group in groups for start in range(0, len(group), size)]

    def _generated(self, prompts: list[list[int]], draws: torch.Tensor) -> list[Sample]:
        trainer, tokenizer = self._trainer, self._tokenizer
        backwards = [torch.tensor([(token, 1) for token in reversed(each)]) for each in prompts]  # To pad on the left.
        ids, mask = pad_sequence(backwards, batch_first=True).flip(1).to(trainer.args.device).unbind(2)
        chooser = _Chooser(self._settings, draws.to(trainer.args.device), self._ends, tokenizer)
        # The model's own settings, such as a repetition penalty, would change the distribution.
        plain = GenerationConfig(  # type: ignore[no-untyped-call,unused-ignore]
            max_new_tokens=self._settings.max_tokens, do_sample=False, use_cache=True, pad_token_id=0
        )
        with evaluating(self._model), trainer.accelerator.autocast(), compat.generating(trainer, plain):
            self._model.generate(
                input_ids=ids.contiguous(),
                attention_mask=mask.contiguous(),
                generation_config=plain,
                logits_processor=LogitsProcessorList([chooser]),
                stopping_criteria=[chooser.all_finished],
                synced_gpus=bool(trainer.is_fsdp_enabled),
            )
        compat.reshard(self._model)
        logprobs = torch.stack(chooser.logprobs, 1).cpu()
        return [
            Sample(
                prompt_tokens=list(prompt),
                tokens=tokens,
                text=None if tokenizer is None else tokenizer.decode(tokens, skip_special_tokens=True),
                logprobs=own[: len(tokens)].clone(),
                finished=finished,
            )
            for prompt, tokens, own, finished in zip(prompts, chooser.tokens, logprobs, chooser.finished, strict=True)
        ]
