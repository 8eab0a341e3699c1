"""`TrainedModel`: find a trained model from any of its run's folders, and load it."""

from __future__ import annotations

import datetime
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from looptrainer._checkpoint import catalog, files, manifest
from looptrainer._utils.errors import UsageError, nearest
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune import _card, _export, _model, _origin, _settings
from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data.examples import READING
from looptrainer.finetune._data.template import Template
from looptrainer.finetune._layout import ADAPTER, MERGED
from looptrainer.finetune._progress import ProgressChannel

_FROM_SETTINGS = "max_length", "processor_options", "load_in_4bit"


def _has_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("adapter_config.json", "config.json"))


class TrainedModel:
    """Construction loads no weights.

    Attributes:
        run: The job's folder, if the model is in one.
        record: Its `finetune.json`. An exported model has only what a chat needs of that.
        folder: The one with the weights. Of a run, that is its adapter, or its whole model, or its last checkpoint.
        step: That of the weights, if it is known.
    """

    def __init__(
        self,
        given: str | Path,
        base_model: str | None = None,
        trust_remote_code: bool = False,
        token: str | None = None,
    ) -> None:
        path = Path(given).expanduser().absolute()
        if not path.is_dir():
            beside = (each.name for each in path.parent.glob("*") if each.is_dir())
            raise UsageError(f"There is no folder {given}.{nearest(path.name, beside)}")
        self.run, self.record = _origin.run_of(path), _origin.record_of(path)
        self.folder, self.step = self._weights_in(path)
        self._base_model, self._channel = base_model, ProgressChannel([])
        data, settings = self.record.get("data", {}), self.record.get("settings", {})
        options = {name: data.get(name) for name in READING} | {name: settings.get(name) for name in _FROM_SETTINGS}
        chosen: dict[str, Any] = {name: value for name, value in options.items() if value}
        self.config = FinetuneConfig(
            model=self.folder, data=path, trust_remote_code=trust_remote_code, hub_token=token, **chosen
        )
        self.source = PretrainedSource(self.config, self._channel, base_model)
        if self.source.adapter is not None:
            _origin.require_same_base(self.record, self.source.name)

    def chat_settings(self, as_adapter: bool) -> dict[str, Any]:
        """What an export must know of the run, and `record_of` reads. Defaults are left out."""
        settings = {name: getattr(self.config, name) for name in _origin.FOR_TEMPLATE}
        if as_adapter:
            settings |= {"load_in_4bit": self.config.load_in_4bit, "base_weights": self.record.get("base_weights")}
        return {name: each for name, each in settings.items() if each} | (
            {} if self.has_chats else {"has_chats": False}
        )

    def _weights_in(self, path: Path) -> tuple[Path, int | None]:
        models = self.record.get("models", {})
        written = [
            (self.run / (kind if models[kind]["folder"] != "." else ""), models[kind]["step"])
            for kind in (ADAPTER, MERGED)
            if self.run and kind in models
        ]
        if path == self.run:
            last = catalog.last_step(path)
            # A run that was resumed and then cut off has trained on since it wrote its model.
            is_outdated = any((last or 0) > each.get("written_at", math.inf) for each in models.values())
            current = (each for each in written if _has_model(each[0]) and not is_outdated)
            found = next(current, (path / f"checkpoint-{last}", last))
        else:
            found = path, dict(written).get(path, catalog.step_of(path))
        if not _has_model(found[0]) or (catalog.step_of(found[0]) is not None and not catalog.is_checkpoint(found[0])):
            cause = "Its job has not saved one yet." if self.run else "Give the output folder of looptrainer finetune."
            raise UsageError(f"{path} has no complete model or adapter. {cause}")
        return found

    @property
    def has_chats(self) -> bool:
        """False if it was trained on plain texts only."""
        return bool(self.record.get("has_chats", True))

    @cached_property
    def template(self) -> Template:
        return Template(self.source.processor, self.config, datetime.datetime.now())

    @property
    def losses(self) -> dict[int, float]:
        """Those of the run's evaluations, by step."""
        last = self.run and self.run / f"checkpoint-{catalog.last_step(self.run)}"
        state = last and manifest.read_json(last / files.TRAINER_STATE)
        return _card.losses_in(state.get("log_history", ())) if isinstance(state, dict) else {}

    def load(self, for_export: bool = False) -> Any:
        """On the GPUs if there are any or, for an export, on the CPU and in the type that the base is stored in."""
        return self._loaded(self.source, for_export)

    def load_untrained(self) -> Any:
        """The model that the job began with, or `None` if that is not known, has moved or has changed."""
        settings, began_as_adapter = self.record.get("settings", {}), self.record.get("card", {}).get("continues")
        if self.source.adapter is not None and not began_as_adapter:
            return self._loaded(self.source, with_adapter=False)
        identity = settings.get("model", "")  # It is a name on the Hub, or a digest of a folder's weights.
        name = (None if began_as_adapter else self._base_model) or self.record.get("started_from") or identity
        if not name or (identity.startswith("weights ") and _settings.weights_in(Path(name)) != identity):
            return None
        config = replace(self.config, model=name, revision=settings.get("revision"))
        source = PretrainedSource(config, self._channel, self._base_model)
        source.processor, source.may_grow = self.source.processor, bool(settings.get("new_tokens")) or source.may_grow
        return self._loaded(source)

    def _loaded(self, source: PretrainedSource, for_export: bool = False, with_adapter: bool = True) -> Any:
        on_gpu = torch.cuda.is_available() and not for_export
        dtype = source.stored_dtype if on_gpu or for_export else torch.float32
        placed = {"device_map": "auto"} if on_gpu else {"device_map": {"": "cpu"}} if self.config.load_in_4bit else {}
        is_quantised = self.config.load_in_4bit and (source.adapter is not None or source is not self.source)
        model = source.weights(dtype=dtype, **placed, **(_model.in_4_bits(dtype) if is_quantised else {}))
        closing = self.template.closing_token if self.has_chats else None
        _export.align_tokens(model, tokenizer_of(source.processor), closing)
        return (source.with_adapter(model, is_trainable=False) if with_adapter else model).eval()
