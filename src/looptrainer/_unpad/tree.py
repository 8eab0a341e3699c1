"""The prefix tree of some rows, laid out as one sequence in which each distinct token stands once.

Tokens are in depth-first order. So token `k` is on the path to token `q` exactly if `k <= q < ends[k]`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from looptrainer._unpad.rows import Batch, Positions, Row, parts, positions_of

_SHORTEST_PREFIX = 8
# Behind a shared prefix, attention needs a mask and so can't skip the future. That costs as much as computing
# `length ** 2 / (10 * hidden size)` more tokens, where `length` is what follows the prefix.
_MASK_COST, _SMALLEST_HIDDEN_SIZE = 10, 512


@dataclass(frozen=True)
class Sharing:
    """Which prefixes are computed once.

    Attributes:
        hidden_size: The model's, if attention is masked. It is `None` with a variable-length kernel.
        repeats: Whether identical rows share too. Under dropout they don't, as a loss may compare their outputs.
    """

    hidden_size: int | None = None
    repeats: bool = True

    def is_worth(self, prefix: int, rest: int) -> bool:
        size = self.hidden_size and max(self.hidden_size, _SMALLEST_HIDDEN_SIZE)
        return prefix >= max(_SHORTEST_PREFIX, rest**2 / (_MASK_COST * size) if size else 0)


def identities(batches: Sequence[Batch], rows: Sequence[Row], positions: Positions) -> list[np.ndarray]:
    """For each row, an array with a line for each real token. Tokens with equal lines get equal embeddings."""
    columns = [parts(batches, rows, key) for key in ("input_ids", "token_type_ids") if key in batches[0]]
    by_row = zip(rows, *columns, positions_of(batches, rows, positions), strict=True)
    return [np.stack([each.long().numpy() for each in own], 1)[row.starts_on_padding :] for row, *own in by_row]


def in_tree_order(tokens: Sequence[np.ndarray], sharing: Sharing) -> Iterator[tuple[int, int]]:
    """Yield each row's number, and how many tokens it shares with the row before. Sorted rows share most that way."""
    seen, keys = Counter[bytes](), []
    for text in (each.tobytes() for each in tokens):
        keys.append((0 if sharing.repeats else seen[text], text))  # A row's second copy goes into a second tree.
        seen[text] += 1
    before = None
    for number in sorted(range(len(tokens)), key=keys.__getitem__):
        common = 0
        if before is not None and keys[before][0] == keys[number][0]:
            shorter = min(len(tokens[before]), len(tokens[number]))
            differing = (tokens[before][:shorter] != tokens[number][:shorter]).any(1).nonzero()[0]
            common = int(differing[0]) if len(differing) else shorter
            goes_on = common == len(tokens[before]) >= _SHORTEST_PREFIX  # Then it needs no mask of its own.
            common *= goes_on or sharing.is_worth(common, len(tokens[number]) - common)
        yield number, common
        before = number


class PrefixTree:
    """Built from the results of `identities`.

    Attributes:
        paths: For each row, where its tokens stand in the sequence.
        ends: For each token, one past the last token that attends to it.
        chains: The stretches `(start, stop)` in which each token follows the one before it.
        blind: Where the rows' padding tokens stand, which attend to nothing.
    """

    def __init__(self, rows: Sequence[Row], tokens: Sequence[np.ndarray], sharing: Sharing) -> None:
        ends, path, size = np.zeros(sum(map(len, rows)), dtype=np.int64), np.zeros(0, dtype=np.int64), 0
        paths, starts, self.blind = {}, [], list[int]()
        for number, common in in_tree_order(tokens, sharing):
            new = len(tokens[number]) - common
            if new and not 0 < common == len(path):
                starts.append(size)
            ends[path[common:]] = size
            paths[number] = path = np.concatenate([path[:common], np.arange(size, size + new)])
            size += new
        ends[path] = size
        for number in (number for number, row in enumerate(rows) if row.starts_on_padding):
            paths[number], ends[size] = np.concatenate([[size], paths[number]]), size + 1
            self.blind.append(size)
            size += 1
        self.paths = [torch.from_numpy(paths[number]) for number in range(len(rows))]
        self.ends = torch.from_numpy(ends[:size])
        starts += self.blind
        self.chains = list(zip(starts, [*starts[1:], size], strict=True))

    def __len__(self) -> int:
        return len(self.ends)

    def prefix(self, start: int) -> torch.Tensor:
        """The tokens before `start` that any token from there on attends to."""
        return self.ends[:start].gt(start).nonzero()[:, 0]

    def laid_out(self, by_row: Sequence[torch.Tensor]) -> torch.Tensor:
        """One value for each distinct token, from one for each token of each row."""
        values = torch.cat(list(by_row))
        return values.new_empty(len(self)).index_put_((torch.cat(self.paths),), values)
