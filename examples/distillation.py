"""Distillation: learn from the labels and from a teacher's softened predictions, and log both losses."""

import torch
import toy
from torch.nn import functional

from looptrainer import LoopTrainer


class Distillation(LoopTrainer):
    teacher = None  # Set this to a model in evaluation mode, on the trainer's device.
    alpha, temperature = 0.5, 2.0

    def loss_and_metrics(self, model, inputs):
        labels = inputs.pop("labels")[:, 1:]
        scored = labels != -100
        student = model(**inputs).logits[:, :-1][scored]
        with torch.no_grad():
            teacher = self.teacher(**inputs).logits[:, :-1][scored]
        hard = functional.cross_entropy(student, labels[scored])
        softened = [(logits / self.temperature).log_softmax(-1) for logits in (student, teacher)]
        soft = functional.kl_div(*softened, log_target=True, reduction="batchmean") * self.temperature**2
        return (1 - self.alpha) * hard + self.alpha * soft, {"hard_loss": hard, "soft_loss": soft}


if __name__ == "__main__":
    large = toy.trainer(LoopTrainer, lambda: toy.language_model(width=64))
    large.train()
    trainer = toy.trainer(Distillation)
    trainer.teacher = large.model.eval()
    trainer.train()
