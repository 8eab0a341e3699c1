"""Evaluate an exponential moving average of the weights, while training goes on with the raw ones."""

import copy
from contextlib import contextmanager

import toy

from looptrainer import LoopTrainer


@contextmanager
def swapped(parameters, others):
    """Exchange the values of two lists of tensors, and exchange them back afterwards."""
    pairs = list(zip(parameters, others, strict=True))

    def swap():
        for first, second in pairs:
            held = first.detach().clone()
            first.data.copy_(second)
            second.data.copy_(held)

    swap()
    try:
        yield
    finally:
        swap()


class Ema(LoopTrainer):
    decay = 0.9

    def prepare(self, run):
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.register_state("average", self.average)
        super().prepare(run)

    def optimizer_step(self, run, window):
        super().optimizer_step(run, window)
        for average, parameter in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 1 - self.decay)

    def run_evaluation(self, run):
        with swapped(self.model.parameters(), self.average.parameters()):
            return super().run_evaluation(run)


if __name__ == "__main__":
    toy.trainer(Ema).train()
