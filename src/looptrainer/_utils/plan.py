"""The number of updates in an epoch and in a run."""

from __future__ import annotations

import math
import sys
from typing import Any

from looptrainer.run import Plan


def count_updates(args: Any, batches: int | None) -> Plan:
    """The plan for epochs of this many micro-batches."""
    if batches is None:
        return Plan(max_steps=args.max_steps, epochs=sys.maxsize, batches_per_epoch=None, updates_per_epoch=None)
    updates = max(math.ceil(batches / args.gradient_accumulation_steps), 1)
    if args.max_steps > 0:
        steps, epochs = args.max_steps, math.ceil(args.max_steps / updates)
    else:
        steps, epochs = math.ceil(args.num_train_epochs * updates), math.ceil(args.num_train_epochs)
    return Plan(max_steps=steps, epochs=epochs, batches_per_epoch=batches, updates_per_epoch=updates)
