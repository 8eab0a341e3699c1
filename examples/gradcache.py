"""GradCache: a contrastive loss over a large batch, with the activations of only one chunk in memory."""

import torch
import toy

from looptrainer import LoopTrainer


def contrastive_loss(pairs):
    """Score each query against every passage of the batch. `pairs` has the shape (rows, 2, width)."""
    scores = pairs[:, 0] @ pairs[:, 1].T
    return torch.nn.functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


class GradCache(LoopTrainer):
    chunk_size = 8

    def loss_and_metrics(self, model, inputs):
        starts = range(0, len(next(iter(inputs.values()))), self.chunk_size)
        chunks = [{key: value[start : start + self.chunk_size] for key, value in inputs.items()} for start in starts]
        with torch.no_grad(), torch.random.fork_rng():  # The second pass then draws the same dropout.
            pairs = torch.cat([model(**chunk) for chunk in chunks])
        loss = contrastive_loss(pairs.requires_grad_())
        if torch.is_grad_enabled():
            (cached,) = torch.autograd.grad(loss, pairs)
            for chunk, gradient in zip(chunks, cached.split(self.chunk_size), strict=True):
                self.backward((model(**chunk) * gradient).sum())
        return loss.detach(), {}


class TwoTowers(torch.nn.Module):
    """Embeds the first two tokens of a row as its query, and the others as its passage."""

    def __init__(self, dropout=0.1):
        super().__init__()
        self.query, self.passage = (torch.nn.EmbeddingBag(128, 16, padding_idx=0) for _ in range(2))
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, input_ids):
        return self.dropout(torch.stack([self.query(input_ids[:, :2]), self.passage(input_ids[:, 2:])], dim=1))


def collate(rows):
    return {"input_ids": toy.collate(rows)["input_ids"]}


if __name__ == "__main__":
    toy.trainer(GradCache, TwoTowers, collate, per_device_train_batch_size=32, learning_rate=0.05).train()
