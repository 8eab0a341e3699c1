"""Per-domain reweighting: after each update, shift weight towards the domains whose loss was higher."""

import torch
import toy

from looptrainer import LoopTrainer


class Mixture(torch.nn.Module):
    """Domain weights that average 1, moved by exponentiated gradient ascent on each domain's mean loss."""

    def __init__(self, domains, step_size):
        super().__init__()
        self.step_size = step_size
        self.register_buffer("weights", torch.ones(domains))
        self.register_buffer("totals", torch.zeros(domains, 2))  # Each domain's loss and tokens since the last update.

    def observe(self, domain, loss, tokens):
        self.totals.index_add_(0, domain, torch.stack([loss.detach().float(), tokens.float()], dim=1))

    def update(self, gather):
        loss, tokens = gather(self.totals[None]).sum(0).unbind(1)
        self.weights *= (self.step_size * loss / tokens.clamp(min=1)).exp()
        self.weights /= self.weights.mean()
        self.totals.zero_()


class DomainWeights(LoopTrainer):
    def init_state(self, run):
        super().init_state(run)
        self.mixture = Mixture(domains=2, step_size=0.05).to(self.args.device)
        self.register_state("mixture", self.mixture)

    def loss_and_metrics(self, model, inputs):
        domain, labels = inputs.pop("domain"), inputs.pop("labels")[:, 1:]
        logits = model(**inputs).logits[:, :-1].transpose(1, 2)
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="none").sum(1)
        tokens = labels.ne(-100).sum(1)
        if model.training:
            self.mixture.observe(domain, loss, tokens)
            loss = loss * self.mixture.weights[domain]
        return loss.sum() / tokens.sum(), {}

    def optimizer_step(self, run, window):
        super().optimizer_step(run, window)
        self.mixture.update(self.accelerator.gather)
        self.record_metric("first_weight", self.mixture.weights[0])


def collate(rows):
    return {**toy.collate(rows), "domain": torch.tensor([row["domain"] for row in rows])}


if __name__ == "__main__":
    toy.trainer(DomainWeights, collator=collate).train()
