"""Let several sessions share one model, each with its own adapter and its own pending gradient."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from looptrainer import compat
from looptrainer._utils.errors import nearest
from looptrainer._utils.models import saves_adapter

_HOLDERS: weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Turn]] = weakref.WeakKeyDictionary()


class Turn:
    """One session's use of a model. While another session has its turn, this one's gradients are kept here.

    Attributes:
        adapter: The name that the session was given, if any.
    """

    def __init__(self, model: Any, adapter: str | None) -> None:
        known = list(model.peft_config) if saves_adapter(model) else []
        if adapter is not None and adapter not in known:
            has = f"Its adapters are {', '.join(known)}" if known else "It is no PeftModel"
            raise ValueError(f"The model has no adapter {adapter!r}. {has}.{nearest(str(adapter), known)}")
        self._model, self.adapter = model, adapter
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._take_over()
        if adapter is not None and compat.adapters_in_use(model) != (adapter,):
            model.set_adapter(adapter)
        self.note_trained()

    def note_trained(self) -> None:
        """What the session trains, after a call that may have changed that."""
        self._in_use = compat.adapters_in_use(self._model)
        self._trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]

    @property
    def other_adapters(self) -> list[str]:
        """Those that the session neither trains nor saves, since another session may."""
        return [name for name in self._model.peft_config if name != self.adapter] if self.adapter else []

    @property
    def is_taken(self) -> bool:
        return self._model in _HOLDERS and _HOLDERS[self._model]() is self

    def _take_over(self) -> None:
        if holder := self._model in _HOLDERS and _HOLDERS[self._model]():
            holder._gradients = [(each, each.grad) for each in self._model.parameters() if each.grad is not None]
        self._model.zero_grad()
        _HOLDERS[self._model] = weakref.ref(self)

    def take(self) -> None:
        """Before each call."""
        was_taken, in_use = self.is_taken, compat.adapters_in_use(self._model)
        if not was_taken:
            self._take_over()
            for parameter, gradient in self._gradients:
                parameter.grad = gradient
            self._gradients = []
        # An adapter that is switched off, as for a reference's log-probabilities, stays so.
        if in_use and in_use != self._in_use and (self.adapter or not was_taken):
            self._model.base_model.set_adapter(list(self._in_use) if len(self._in_use) > 1 else self._in_use[0])
            self._model.active_adapter = self._in_use[0]
            self._restore_trained()

    def _restore_trained(self) -> None:
        """PEFT unfreezes all of an adapter when it switches to it, also the parts that the user has frozen."""
        trained = set(map(id, self._trained))
        for parameter in self._model.parameters():
            if parameter.requires_grad != (id(parameter) in trained):
                parameter.requires_grad_(id(parameter) in trained)

    def require_own_adapter(self) -> None:
        if (now := compat.adapters_in_use(self._model)) != self._in_use:
            own, state = ", ".join(self._in_use), f"has {', '.join(now)} active" if now else "has its adapters off"
            raise RuntimeError(
                f"This session trains the adapter {own}, but the model {state}, so a step would train nothing. Switch "
                "back, or give each adapter a trainer and a session of its own: TrainingSession(trainer, adapter=...)."
            )

    @contextmanager
    def adapter_off(self) -> Iterator[None]:
        if not saves_adapter(self._model):
            raise ValueError(
                "reference=True switches the adapter off, and this model has none. Take the reference's "
                "log-probabilities before the first update, or from a second session on a copy of the model."
            )
        flags = [(parameter, parameter.requires_grad) for parameter in self._model.parameters()]
        try:
            with self._model.disable_adapter():
                yield
        finally:
            for parameter, flag in flags:
                if parameter.requires_grad != flag:
                    parameter.requires_grad_(flag)
