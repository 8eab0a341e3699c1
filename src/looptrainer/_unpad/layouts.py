"""The two ways to run a backbone on padded rows without their padding: as a prefix tree, or in trimmed groups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from looptrainer import compat
from looptrainer._unpad.attention import TreeAttention
from looptrainer._unpad.grouping import Group
from looptrainer._unpad.host import on_device
from looptrainer._unpad.rows import Batch, NotExact, Positions, Row, parts, positions_of, trimmed
from looptrainer._unpad.tree import PrefixTree, Sharing, identities

_BY_TOKEN, _BY_ROW = ("last_hidden_state", "hidden_states"), ("pooler_output",)


@dataclass(frozen=True)
class Layout:
    """A way to arrange rows that a trial has shown to be exact for one backbone.

    Attributes:
        flat: The rows become one sequence, their prefix tree. Otherwise they are sorted, grouped and trimmed.
        positions: How their `position_ids` are numbered.
        kernel: A variable-length attention kernel for the tree, if one can be used.
        left: Padding on the left may be dropped too.
        padding_token: The output at the last padding token on the left can be reproduced, and so is computed.
    """

    flat: bool
    positions: Positions = "restart"
    kernel: Callable[..., Any] | None = None
    left: bool = True
    padding_token: bool = True


@dataclass(frozen=True)
class Traits:
    """What a layout needs to know of a backbone."""

    configs: Sequence[Any]
    hidden_size: int
    padding: int


class Arrangement:
    """One call's rows in a layout.

    Attributes:
        passes: The by-token inputs of each forward pass, in main memory.
        index: For each position of the padded batch, the computed token that it gets. Padding gets its row's nearest.
        is_padding: The positions that are not computed.
        tokens: How many are computed.
    """

    def __init__(
        self,
        batch: Batch,
        rows: Sequence[Row],
        passes: list[Batch],
        paths: Sequence[torch.Tensor],
        attention: TreeAttention | None = None,
    ) -> None:
        self._rows, self.passes, self.is_flat = rows, passes, attention is not None
        self._keywords = {compat.ATTENTION_KEYWORD: attention} if self.is_flat else {}
        self.tokens = sum(each["input_ids"].numel() for each in passes)
        self.index = torch.zeros(batch["input_ids"].shape, dtype=torch.long)
        self.is_padding = torch.ones(batch["input_ids"].shape, dtype=torch.bool)
        for row, path in zip(rows, paths, strict=True):
            self.index[row.index] = path[(torch.arange(self.index.shape[1]) - row.start).clamp(0, len(row) - 1)]
            self.is_padding[row.index, row.start : row.end] = False

    def run(self, forward: Callable[..., Any], traits: Traits, device: torch.device, options: Any) -> list[Any]:
        """Each pass's outputs."""
        with compat.attention_replaced(traits.configs) if self.is_flat else compat.attention_restored(traits.configs):
            inputs = ({key: on_device(value, device) for key, value in each.items()} for each in self.passes)
            return [forward(**each, **options, **self._keywords) for each in inputs]

    def padded(self, outputs: Sequence[Any], spread: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """The outputs that the padded batch would have had. `spread` turns a row per token into the padded shape."""
        result, spread_already = outputs[0], dict[int, torch.Tensor]()

        def by_token(each_pass: Sequence[Any]) -> torch.Tensor:
            shapes = [getattr(each, "shape", ())[:-1] for each in each_pass]
            if shapes != [each["input_ids"].shape for each in self.passes]:
                raise NotExact("the model's hidden states are not one for each token")
            if id(each_pass[0]) not in spread_already:  # The last of `hidden_states` is `last_hidden_state`.
                rows = [each.flatten(0, 1) for each in each_pass]
                spread_already[id(each_pass[0])] = spread(torch.cat(rows) if len(rows) > 1 else rows[0])
            return spread_already[id(each_pass[0])]

        fields = {name: [each[name] for each in outputs] for name, value in result.items() if _holds_tensor(value)}
        for name, values in fields.items():
            if name in _BY_TOKEN and torch.is_tensor(values[0]):
                result[name] = by_token(values)
            elif name in _BY_TOKEN:
                result[name] = tuple(map(by_token, zip(*values, strict=True)))
            elif name in _BY_ROW and not self.is_flat and len(self._rows) == len(self.index):
                order = torch.tensor([row.index for row in self._rows]).argsort()
                result[name] = torch.cat(values).index_select(0, on_device(order, values[0].device))
            else:
                raise NotExact(f"it is not known how to pad the model's {name}")
        return result


def _holds_tensor(value: Any) -> bool:
    return any(map(_holds_tensor, value)) if isinstance(value, (tuple, list)) else torch.is_tensor(value)


def as_tree(
    batch: Batch, rows: Sequence[Row], layout: Layout, sharing: Sharing, hidden_size: int | None
) -> Arrangement:
    tree = PrefixTree(rows, identities([batch], rows, layout.positions), sharing)
    columns = {key: parts([batch], rows, key) for key in batch if key != "attention_mask"}
    columns["position_ids"] = positions_of([batch], rows, layout.positions)
    inputs = {key: tree.laid_out(by_row)[None] for key, by_row in columns.items()}
    attention = TreeAttention(tree, layout.kernel, hidden_size)
    return Arrangement(batch, rows, [inputs], tree.paths, attention)


def in_groups(batch: Batch, groups: Sequence[Group], layout: Layout, traits: Traits) -> Arrangement:
    passes: list[Batch] = [trimmed([batch], group.rows, layout.positions, None, traits.padding) for group in groups]
    paths, start = [], 0
    for group, inputs in zip(groups, passes, strict=True):
        for row in group.rows:
            paths.append(torch.arange(start, start + len(row)))
            start += inputs["input_ids"].shape[1]
    return Arrangement(batch, [row for group in groups for row in group.rows], passes, paths)
