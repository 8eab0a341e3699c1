"""Sharpness-aware minimisation: update with the gradient at the nearby point of highest loss."""

from contextlib import contextmanager

import torch
import toy

from looptrainer import LoopTrainer


@contextmanager
def moved_uphill(model, rho):
    """Move the weights a distance of rho along their gradient, and back afterwards."""
    parameters = [parameter for parameter in model.parameters() if parameter.grad is not None]
    originals = [parameter.detach().clone() for parameter in parameters]
    norm = torch.stack([parameter.grad.norm().to(parameters[0].device) for parameter in parameters]).norm()
    for parameter in parameters:
        parameter.data += parameter.grad * (rho / (norm.to(parameter.device) + 1e-12))
    try:
        yield
    finally:
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data.copy_(original)


class Sam(LoopTrainer):
    rho = 0.05

    def compute_gradients(self, run, window):
        loss = super().compute_gradients(run, window)
        with moved_uphill(self.model, self.rho):
            self.zero_gradients(run)
            uphill = super().compute_gradients(run, window)  # The same batches and dropout again.
        self.record_metric("sharpness", uphill - loss)
        return loss


if __name__ == "__main__":
    toy.trainer(Sam).train()
