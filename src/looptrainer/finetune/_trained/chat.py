"""`looptrainer chat`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from transformers import TextStreamer

from looptrainer._utils.errors import UsageError, printable
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._data.records import RowError
from looptrainer.finetune._data.turns import Turn, text_turn
from looptrainer.finetune._trained.generation import generate, room_after
from looptrainer.finetune._trained.model import TrainedModel


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def _typed() -> Iterator[str]:
    print("Type a message. /clear begins a new chat, Ctrl-C cuts an answer off, and Ctrl-D ends.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("\n> ")


class _Chat:
    def __init__(self, trained: TrainedModel, options: argparse.Namespace) -> None:
        self._trained, self._options, self._model = trained, options, trained.load()
        self._tokenizer: Any = tokenizer_of(trained.source.processor)
        system = trained.config.system_prompt if options.system_prompt is None else options.system_prompt
        self._system: list[Turn] = [text_turn("system", system)] if system else []
        self.turns: list[Turn] = []

    def _prompt(self, message: str) -> list[int]:
        """A model that was trained on plain texts goes on with the message."""
        if not self._trained.has_chats:
            return list(self._tokenizer(message, verbose=False).input_ids)
        try:
            text = self._trained.template.render(
                [*self._system, *self.turns, text_turn("user", message)], None, {}, prompt=True
            )
        except RowError as error:
            raise UsageError(str(error)) from None
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def answer(self, message: str) -> None:
        ids, most = self._prompt(message), self._options.max_tokens
        if (room := room_after(self._model, len(ids), most)) < 1:
            raise UsageError(
                f"The chat has {len(ids):,} tokens, which leaves the model no room. Shorten it, or type /clear."
            )
        printer = _Printer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
        inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
        (tokens,) = generate(self._model, inputs, room, self._options.temperature, streamer=printer)
        self.turns += [
            text_turn("user", message),
            text_turn("assistant", self._tokenizer.decode(tokens, skip_special_tokens=True)),
        ]


def run(trained: TrainedModel, options: argparse.Namespace) -> int:
    chat = _Chat(trained, options)
    if not sys.stdin.isatty():
        for line in filter(None, (each.strip("\ufeff").strip() for each in sys.stdin)):
            chat.turns = []
            chat.answer(line)
        return 0
    for line in filter(None, map(str.strip, _typed())):
        try:
            if line == "/clear":
                chat.turns.clear()
            else:
                chat.answer(line)
        except (KeyboardInterrupt, UsageError) as error:
            print(f"\n{printable(str(error))}", file=sys.stderr)
    return 0
