"""A session's whole state, in one file that is replaced in one step."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from looptrainer import compat
from looptrainer._checkpoint import codec, disk
from looptrainer._checkpoint.frozen import Frozen
from looptrainer._notices import logger
from looptrainer._session.chance import Chance
from looptrainer._session.crew import Pending, SessionCrew
from looptrainer._session.identity import identity, require_same

FILE = "looptrainer_session.safetensors"
FORMAT = 1
_COUNTERS = ("global_step", "epoch", "log_history", "total_flos", "num_input_tokens_seen")


def tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and lasting buffers. A tied one has its first name only."""
    lasting = model.state_dict().keys()
    return dict(model.named_parameters()) | {name: each for name, each in model.named_buffers() if name in lasting}


def read(folder: Path, *sections: str, device: torch.device | None = None) -> list[Any]:
    """The header, and then these."""
    path, device = folder / FILE, device or torch.device("cpu")
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no {FILE}. For a checkpoint, a model or an adapter use load_weights().")
    header = codec.read(path, "session", device)
    if not isinstance(header, dict) or "format" not in header:
        raise ValueError(f"{path} is not a session's state.")
    if header["format"] != FORMAT:
        raise ValueError(f"{path} has format {header['format']}, and this looptrainer reads {FORMAT}. Upgrade it.")
    return [header, *(codec.read(path, section, device) for section in sections)]


class State:
    """Writes and reads it.

    Attributes:
        whole: Frozen weights are saved too. Under an adapter they aren't, unless `load_weights` has changed them.
    """

    def __init__(self, trainer: Any, crew: SessionCrew, chance: Chance) -> None:
        self._trainer, self._crew, self._chance = trainer, crew, chance
        self._model = compat.uncompiled(trainer.model)
        self._identity, self._frozen = identity(trainer, crew.declared), Frozen()
        self._registry, self._metrics = trainer._loop_residents.additions.registry, trainer._loop_residents.metrics
        self.whole = not compat.saves_adapter(self._model)

    def note_trained(self) -> None:
        if not self.whole:
            self._frozen.note_trained(self._model)

    def save(self, folder: Path) -> None:
        trainer, crew, pending = self._trainer, self._crew, self._crew.pending
        if pending.loss_fn is not None:
            raise RuntimeError(
                f"The pending batches wait for {type(trainer).__name__}'s own phases with a loss_fn, which is code "
                "and can't be saved. Call save_state() after optim_step()."
            )
        self.note_trained()
        if not self.whole:
            self._frozen.select(self._model)
        digests = {} if self.whole else self._frozen.digests
        sections = {
            "session": {"format": FORMAT, "identity": self._identity, "frozen": digests},
            "weights": {name: each for name, each in tensors_of(self._model).items() if name not in digests},
            "optimizer": trainer.optimizer.state_dict(),
            "registered": self._registry.state(),
            "pending": {**vars(pending), "gradients": [_savable(parameter.grad) for parameter in crew.parameters]},
            "progress": self._progress(),
        }
        staged = folder / f".{FILE}.new"
        try:
            codec.write(staged, sections)
            disk.sync(staged)
            os.replace(staged, folder / FILE)
        finally:
            for leftover in folder.glob(f".*{FILE}.new*"):
                leftover.unlink()
        disk.sync(folder)

    def _progress(self) -> dict[str, Any]:
        trainer, crew, scaler = self._trainer, self._crew, self._trainer.accelerator.scaler
        return {
            "counters": {name: value for name, value in vars(trainer.state).items() if name in _COUNTERS},
            "flos": trainer.current_flos,
            # Some keep a method of their own among their numbers.
            "schedule": {key: each for key, each in trainer.lr_scheduler.state_dict().items() if not callable(each)},
            "scaler": None if scaler is None else scaler.state_dict(),
            "loss": crew.ledger.state(),
            "metrics": self._metrics.training.state(),
            "outside": crew.trained.state(),
            "callbacks": compat.callback_states(trainer),
            "subclass": {name: value for name, value in compat.peer_state(trainer).items() if codec.can_encode(value)},
            "generators": self._chance.state(),
        }

    def loader(self, folder: Path) -> Callable[[], None]:
        """Reads and checks everything. Nothing changes until the result is called."""
        (header,) = read(folder)
        require_same(header["identity"], self._identity, str(folder))
        self._frozen.check(self._model, header["frozen"], str(folder))
        _, weights, optimizer = read(folder, "weights", "optimizer")
        _, registered, pending, progress = read(
            folder, "registered", "pending", "progress", device=self._trainer.args.device
        )

        def load() -> None:
            self.whole = not header["frozen"]
            own = tensors_of(self._model)
            for name in weights.keys() & own.keys():
                own[name].detach().copy_(weights[name])
            self._trainer.optimizer.load_state_dict(optimizer)
            self._registry.restore(registered, logger.warning)
            self._crew.trained.update()
            self._load_progress(progress)
            self._load_pending(pending)

        return load

    def _load_progress(self, progress: dict[str, Any]) -> None:
        trainer, crew, schedule = self._trainer, self._crew, self._trainer.lr_scheduler
        vars(trainer.state).update(
            {key: each for key, each in progress["counters"].items() if key in vars(trainer.state)}
        )
        trainer.current_flos = progress["flos"]
        schedule.load_state_dict({**schedule.state_dict(), **progress["schedule"]})
        if progress["scaler"]:
            trainer.accelerator.scaler.load_state_dict(progress["scaler"])
        crew.ledger.load(progress["loss"])
        self._metrics.training.load(progress["metrics"])
        crew.trained.load(progress["outside"])
        compat.restore_callbacks(trainer, progress["callbacks"])
        compat.load_peer_state(trainer, progress["subclass"])
        self._chance.load(progress["generators"])

    def _load_pending(self, saved: dict[str, Any]) -> None:
        for parameter, gradient in zip(self._crew.parameters, saved.pop("gradients"), strict=True):
            if isinstance(gradient, tuple):
                gradient = torch.sparse_coo_tensor(gradient[0], gradient[1], parameter.shape)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        self._crew.pending = Pending(**saved)
        if saved["losses"]:
            compat.start_scaler(self._trainer)


def _savable(gradient: torch.Tensor | None) -> Any:
    """A sparse one as its indices and values."""
    return (gradient._indices(), gradient._values()) if gradient is not None and gradient.is_sparse else gradient
