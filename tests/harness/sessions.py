"""Sessions on the harness's cases."""

import math
from functools import partial

import torch

from looptrainer import LoopTrainer, TrainingSession
from tests.harness.oracle import descend, gradients_of, windows_of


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


def plain_logprobs(model, rows):
    """Each row alone, from its full logits."""
    found = []
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"])[1:]
        logits = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, -ids.shape[1] : -1]
        found.append(logits.log_softmax(-1)[labels != -100].gather(1, labels[labels != -100, None])[:, 0])
    return found


def with_columns(case, rows):
    """The columns of every named loss. The old policy and the reference are other models."""
    old, reference = (plain_logprobs(case.but(seed=seed).model(), rows) for seed in (4, 5))
    return [
        {
            **row,
            "weights": old[n].detach() + 4,
            "advantages": n % 3 - 0.8,
            "old_logprobs": (2 * old[n] + 3.5).tolist(),
            "ref_logprobs": reference[n].detach(),
        }
        for n, row in enumerate(rows)
    ]


def _policy(rows, logprobs, low=math.inf, high=math.inf, beta=0):
    terms = []
    for row, new in zip(rows, logprobs, strict=True):
        ratio, gap = (new - torch.tensor(row["old_logprobs"])).exp(), row["ref_logprobs"] - new
        gain = torch.minimum(ratio * row["advantages"], ratio.clamp(1 - low, 1 + high) * row["advantages"])
        terms.append(beta * (gap.exp() - gap - 1) - gain)
    return torch.cat(terms).mean()


def _dpo(rows, logprobs):
    rewards = torch.stack(
        [0.5 * (new.sum() - row["ref_logprobs"].sum()) for row, new in zip(rows, logprobs, strict=True)]
    )
    return (1 + (rewards[1::2] - rewards[::2]).exp()).log().mean()


def _weighted(rows, logprobs):
    return -torch.cat([row.get("weights", 1) * new for row, new in zip(rows, logprobs, strict=True)]).mean()


# Each loss in plain torch, with the settings that make the session's equal to it.
LOSSES = {
    "cross_entropy": (_weighted, {}),
    "importance_sampling": (_policy, {}),
    "ppo": (partial(_policy, low=0.05, high=0.1, beta=0.3), {"clip_low": 0.05, "clip_high": 0.1, "beta": 0.3}),
    "dpo": (_dpo, {"beta": 0.5}),
}


def stepped(model, rows, name):
    """The model after one step of plain SGD, and the loss."""
    loss, trained = (
        LOSSES[name][0](rows, plain_logprobs(model, rows)),
        [p for p in model.parameters() if p.requires_grad],
    )
    descend(trained, gradients_of(loss, trained))
    return model, loss.item()
