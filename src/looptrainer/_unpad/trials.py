"""What every trial of a model needs: made-up tokens, a tolerance, and a run that leaves no trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._unpad.rows import NotExact
from looptrainer._utils.modules import evaluating
from looptrainer._utils.rng import fork_rng

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


@contextmanager
def trying(trainer: LoopTrainer, model: Any) -> Iterator[None]:
    """With gradients, but without dropout. An error becomes `NotExact`, unless it is a lack of memory."""
    try:
        with evaluating(model), fork_rng(trainer.args.device), torch.enable_grad():
            yield
    except NotExact:
        raise
    except Exception as error:  # A model's own code may raise anything.
        if compat.is_out_of_memory(error):
            raise
        raise NotExact(f"a trial of it failed ({type(error).__name__}: {str(error).strip():.120})") from None


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """It is taken on the CPU, since MPS has no float64."""
    got, expected = (each.detach().cpu().double() for each in (got, expected))
    return float((got - expected).norm() / expected.norm())


def tolerance(trainer: LoopTrainer, model: Any) -> float:
    """The relative error that rounding can explain, on this device and at this precision."""
    halves = (parameter.element_size() < 4 for parameter in model.parameters())
    if trainer.args.bf16 or trainer.args.fp16 or any(halves):
        return 5e-2
    return 1e-4 if trainer.args.device.type == "cpu" else 5e-3  # A GPU may multiply in TF32.


def noise(*shape: int) -> torch.Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def made_up_tokens(model: Any, padding: int, *shape: int) -> torch.Tensor:
    size = getattr(model.get_input_embeddings(), "num_embeddings", None) or len(model.get_input_embeddings().weight)
    choices = [token for token in range(min(size, 1000)) if token != padding]
    choices = choices[len(choices) // 4 :]  # Special tokens come first, and are avoided.
    return torch.tensor(choices)[(noise(*shape) * len(choices)).long()]
