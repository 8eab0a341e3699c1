"""Compare large tensors without keeping them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from looptrainer._utils.tensors import dense_parts

_SUMS = 1021  # It is a prime, so that no sum runs along one column of a matrix, where a softmax's gradients cancel.


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """A few thousand numbers in main memory that are linear in the tensor, so relative distances are roughly kept.

    They are sums, which every value is in, and single values, which show changes that a sum would round away.
    """
    found = [torch.zeros(0)]
    for part in dense_parts(tensor):
        values = (torch.view_as_real(part) if part.is_complex() else part).reshape(-1)
        whole = len(values) // _SUMS * _SUMS
        found += [values[whole:], values[: whole : max(whole // _SUMS, 1)]]
        if whole > _SUMS and values.is_floating_point():
            found.append(values[:whole].view(-1, _SUMS).sum(0, dtype=torch.promote_types(values.dtype, torch.float32)))
    return torch.cat([each.cpu().double() for each in found])


def distance(first: object, second: object) -> float:
    """Between two sketches. Any other two values are either equal or infinitely far apart."""
    if torch.is_tensor(first) and torch.is_tensor(second):
        return float((first.nan_to_num() - second.nan_to_num()).norm()) if first.shape == second.shape else math.inf
    return 0 if type(first) is type(second) and first == second else math.inf


def aligned(*sketches: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """One vector for each set of named sketches. A name that a set lacks is zero there."""
    every = {name: each for named in sketches for name, each in named.items()}
    return [
        torch.cat([torch.zeros(0), *(named.get(name, torch.zeros_like(like)) for name, like in every.items())])
        for named in sketches
    ]
