"""Sessions on the harness's cases."""

from looptrainer import LoopTrainer, TrainingSession
from tests.harness.oracle import windows_of


def opened(case, base=LoopTrainer, max_steps=6):
    """On a trainer with no dataset. Call it inside `isolated()`."""
    bare = case.but(extras=lambda model: {**case.extras(model), "train_dataset": None, "eval_dataset": None})
    return TrainingSession(bare.build(base), max_steps=max_steps)


def calls_of(case):
    """The rows of each of the case's windows."""
    return [[row for batch in window for row in batch] for window in windows_of(case)]


def fed(session, windows, call_size=None):
    for rows in windows:
        for start in range(0, len(rows), call_size or len(rows)):
            session.forward_backward(rows[start : start + (call_size or len(rows))])
        session.optim_step()
    return session
