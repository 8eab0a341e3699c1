"""Two optimizers: SGD on a cosine schedule for the matrices, and AdamW on the usual schedule for the rest."""

import torch
import toy

from looptrainer import LoopTrainer


class TwoOptimizers(LoopTrainer):
    def prepare(self, run):
        vectors = [parameter for parameter in self.model.parameters() if parameter.ndim < 2]
        self.optimizer = torch.optim.AdamW(vectors, lr=self.args.learning_rate)
        super().prepare(run)
        matrices = [parameter for parameter in self.model.parameters() if parameter.ndim >= 2]
        self.second = torch.optim.SGD(matrices, lr=0.1, momentum=0.9)
        self.second_schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.second, run.plan.max_steps)
        self.register_state("second", self.second)
        self.register_state("second_schedule", self.second_schedule)

    def optimizer_step(self, run, window):
        super().optimizer_step(run, window)
        self.record_metric("second_rate", self.second_schedule.get_last_lr()[0])
        self.second.step()
        self.second_schedule.step()


if __name__ == "__main__":
    toy.trainer(TwoOptimizers).train()
