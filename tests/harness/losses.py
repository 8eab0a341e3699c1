"""Ways that people write a loss term. Each is a function of the logits and the batch, for any number of rows."""

import random

import torch
from torch.nn import functional

from tests.harness.tasks import VOCABULARY

CLASS_WEIGHTS = torch.linspace(0.2, 3, VOCABULARY)


def rows(count, seed=1):
    """For a causal LM, with first labels, a mask of their own and now and then no label at all."""
    rng, made = random.Random(seed), []
    for _ in range(count):
        ids = [rng.randrange(1, VOCABULARY) for _ in range(rng.randrange(4, 13))]
        prompt = rng.randrange(3)
        keep = [float(rng.random() < 0.6) for _ in ids]
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:], "keep": keep, "w": rng.random() + 0.1})
    return made


def collate(batch):
    width = max(len(row["input_ids"]) for row in batch)

    def padded(key, fill):
        return torch.tensor([row[key] + [fill] * (width - len(row[key])) for row in batch])

    ids = padded("input_ids", 0)
    columns = {
        "labels": padded("labels", -100),
        "keep": padded("keep", 0.0),
        "w": torch.tensor([r["w"] for r in batch]),
    }
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), **columns}


def logits_of(model, batch):
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits


def entropy(logits, batch, **options):
    return functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], **options)


def each(logits, batch):
    return entropy(logits, batch, reduction="none")


def scored(batch):
    return batch["labels"][:, 1:] != -100


def by_row(logits, batch):
    return each(logits, batch).sum(1) / scored(batch).sum(1)


def flat_view(logits, batch):
    shifted, labels = logits[..., :-1, :].contiguous(), batch["labels"][..., 1:].contiguous()
    return torch.nn.CrossEntropyLoss()(shifted.view(-1, VOCABULARY), labels.view(-1))


def sizes_built_in(logits, batch):
    count, width, _ = logits.shape
    size = count * (width - 1)
    return functional.cross_entropy(logits[:, :-1].reshape(size, -1), batch["labels"][:, 1:].reshape(size))


def masked(mask_of):
    def term(logits, batch):
        mask = mask_of(logits, batch).float()
        return (logits.logsumexp(-1).square() * mask).sum() / mask.sum().clamp(min=1)

    return term


def row_loop(logits, batch):
    total = 0
    for index in range(len(logits)):
        total += functional.cross_entropy(logits[index, :-1], batch["labels"][index, 1:])
    return total / len(logits)


def row_slices(logits, batch):
    rows = range(len(logits))
    return sum(entropy(logits[at : at + 1], {"labels": batch["labels"][at : at + 1]}) for at in rows) / len(rows)


def row_loop_dividing(logits, batch):
    pairs = zip(logits, batch["labels"], strict=True)
    return sum(functional.cross_entropy(row[:-1], labels[1:]) / len(logits) for row, labels in pairs)


def row_loop_stacked(logits, batch):
    pairs = zip(logits, batch["labels"], strict=True)
    return torch.stack([functional.cross_entropy(row[:-1], labels[1:]) for row, labels in pairs]).mean()


def tasks(logits, batch):
    total, task = 0, batch["input_ids"][:, 0] % 3
    for number in range(3):
        if (chosen := task == number).any():
            total = total + (number + 1) * by_row(logits, batch)[chosen].mean()
    return total


def kept_rows(logits, batch):
    losses = by_row(logits, batch)
    kept = [losses[index] for index in range(len(losses)) if batch["w"][index] > 0.3]
    return torch.stack(kept).mean() if kept else 0 * logits.sum()


def skipping_loop(logits, batch):
    losses = by_row(logits, batch)
    kept = [weight * losses[index] for index, weight in enumerate(batch["w"].tolist()) if weight > 0.3]
    return sum(kept) / len(kept) if kept else 0 * logits.sum()


def counting_loop(read):
    def term(logits, batch):
        total, count = torch.tensor(0.0), 0
        for row, labels in zip(logits[:, :-1], batch["labels"][:, 1:], strict=True):
            total = total + functional.cross_entropy(row, labels, reduction="sum")
            count = count + read((labels != -100).sum())
        return total / count

    return term


def chunk_sums(logits, batch):
    """Their number goes with the batch's size."""
    pairs = zip(logits[:, :-1].flatten(0, 1).split(5), batch["labels"][:, 1:].flatten().split(5), strict=True)
    return [functional.cross_entropy(*pair, reduction="sum") for pair in pairs]


def chunks_of_positions(logits, batch):
    sums, counts = each(logits, batch).chunk(3, 1), scored(batch).chunk(3, 1)
    return sum(part.sum() for part in sums) / sum(part.sum().item() for part in counts)


def over_objects(logits, batch):
    found = [row[ids < 4] for row, ids in zip(logits, batch["input_ids"] + 9 * (batch["input_ids"] == 0), strict=True)]
    objects = torch.cat(found)
    return objects.square().sum() / max(len(objects), 1) / 30


def in_slots(logits, batch):
    parts = torch.zeros(3)
    parts[0] = entropy(logits, batch)
    parts[1] += by_row(logits, batch).mean()
    parts[1] *= 0.5
    return parts.sum()


def by_dot(logits, batch):
    return torch.stack([entropy(logits, batch), by_row(logits, batch).mean()]).dot(torch.tensor([0.3, 0.7]))


def rare_sum_first(logits, batch):
    rare = batch["input_ids"] == 7
    first = logits[rare].square().sum() / 50 if rare.any() else 0
    return first + by_row(logits, batch).sum() / len(logits)


def used_twice(logits, batch):
    mean = by_row(logits, batch).sum() / len(logits)
    return 0.5 * mean + 0.5 * (mean + entropy(logits, batch))


def guarded(logits, batch):
    loss = entropy(logits, batch)
    return torch.where(loss.isnan(), torch.zeros_like(loss), loss)


def in_place(logits, batch):
    loss = each(logits, batch).sum()
    loss /= scored(batch).sum()
    loss *= 1.5
    return loss


def selected_kl(logits, batch):
    student = logits[:, :-1][scored(batch)].log_softmax(-1)
    return functional.kl_div(student, torch.full_like(student, 1 / VOCABULARY), reduction="batchmean")


def by_indices(logits, batch):
    return logits[torch.where(batch["keep"] + batch["attention_mask"] > 1)].square().mean()


class Kernel(torch.autograd.Function):
    """A loss whose forward pass is torch's, and whose graph is one node."""

    @staticmethod
    def forward(ctx, losses, mask):
        ctx.save_for_backward(mask / mask.sum())
        return (losses * mask).sum() / mask.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


TERMS = {
    "labels": entropy,
    "labels, flattened": flat_view,
    "labels, with sizes built in": sizes_built_in,
    "labels, selected": lambda logits, batch: each(logits, batch)[scored(batch)].mean(),
    "labels, selected and batchmean": selected_kl,
    "labels, by item": lambda logits, batch: each(logits, batch).sum() / max(scored(batch).sum().item(), 1),
    "labels, with an epsilon": lambda logits, batch: each(logits, batch).sum() / (scored(batch).sum() + 1e-8),
    "labels, divided first": lambda logits, batch: (each(logits, batch) / scored(batch).sum()).sum(),
    "labels, by a reciprocal": lambda logits, batch: each(logits, batch).sum() * (1 / scored(batch).sum()),
    "labels, in place": in_place,
    "labels, in a kernel": lambda logits, batch: Kernel.apply(each(logits, batch), scored(batch).float()),
    "class weights": lambda logits, batch: entropy(logits, batch, weight=CLASS_WEIGHTS),
    "smoothed": lambda logits, batch: entropy(logits, batch, label_smoothing=0.1),
    "real tokens": masked(lambda logits, batch: batch["attention_mask"]),
    "a column's mask": masked(lambda logits, batch: batch["keep"]),
    "a computed mask": masked(lambda logits, batch: batch["input_ids"] % 3 == 1),
    "a mask from the outputs": masked(lambda logits, batch: (logits[..., 0] > 0) & batch["attention_mask"].bool()),
    "by indices": by_indices,
    "rows": lambda logits, batch: by_row(logits, batch).mean(),
    "rows, by len": lambda logits, batch: by_row(logits, batch).sum() / len(logits),
    "rows, by size": lambda logits, batch: by_row(logits, batch).sum() * (0.5 / logits.size(0)),
    "rows, weighted": lambda logits, batch: (by_row(logits, batch) * batch["w"]).sum() / batch["w"].sum(),
    "rows, by a mean weight": lambda logits, batch: (by_row(logits, batch) * batch["w"]).mean() / batch["w"].mean(),
    "rows, in a loop": row_loop,
    "rows, divided in a loop": row_loop_dividing,
    "rows, in slices": row_slices,
    "rows, stacked": row_loop_stacked,
    "elements": lambda logits, batch: functional.mse_loss(logits[:, 0], torch.ones_like(logits[:, 0])),
    "elements, in two steps": lambda logits, batch: logits[:, 1].square().mean(0).sum() / 8,
    "over few positives": lambda logits, batch: (
        each(logits, batch).sum() / 9 / (batch["input_ids"] < 3).logical_and(batch["attention_mask"]).sum().clamp(min=1)
    ),
    "added to each row": lambda logits, batch: (entropy(logits, batch) + 0.1 * by_row(logits, batch)).mean(),
    "not NaN": lambda logits, batch: each(logits, batch).masked_fill(~scored(batch), torch.nan).nanmean(),
    "guarded": guarded,
    "tasks": tasks,
    "kept rows": kept_rows,
    "rows, some skipped": skipping_loop,
    "labels, counted by row": counting_loop(lambda count: count),
    "labels, counted by row and item": counting_loop(torch.Tensor.item),
    "labels, each row divided": lambda logits, batch: sum(
        row.sum() / scored(batch).sum() for row in each(logits, batch)
    ),
    "labels, in chunks": lambda logits, batch: (
        sum(chunk_sums(logits, batch), torch.zeros(())) / int(scored(batch).sum())
    ),
    "labels, each chunk divided": lambda logits, batch: sum(
        one / scored(batch).sum() for one in chunk_sums(logits, batch)
    ),
    "labels, by two means": lambda logits, batch: each(logits, batch).mean() / scored(batch).float().mean(),
    "guarded by max": lambda logits, batch: (
        (by_row(logits, batch) * (batch["w"] > 0.5)).sum() / max(1, (batch["w"] > 0.5).sum())
    ),
    "a sum, in a loop after a mean": lambda logits, batch: sum(by_row(logits, batch) / 20, entropy(logits, batch)),
    "a constant in between": lambda logits, batch: entropy(logits, batch) + 0.5 + by_row(logits, batch).mean(),
    "labels, in chunks of positions": chunks_of_positions,
    "objects, guarded": over_objects,
    "in slots": in_slots,
    "by a dot product": by_dot,
    "a rare sum first": rare_sum_first,
    "used twice": used_twice,
    "a sum": lambda logits, batch: entropy(logits, batch, reduction="sum") / 50,
    "a sum, halved": lambda logits, batch: by_row(logits, batch).sum() / 2,
    "a mean times its rows": lambda logits, batch: by_row(logits, batch).mean() * len(logits) / 10,
    "a mean times its labels": lambda logits, batch: entropy(logits, batch) * scored(batch).sum() / 50,
}
