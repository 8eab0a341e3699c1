"""MeZO: estimate the gradient from two losses along one random direction, with no backward pass.

The estimate goes into `.grad`, so clipping and any optimizer apply. To save the memory of `.grad` too,
keep only the slope, and move the weights along the direction in `optimizer_step`.
"""

import torch
import toy

from looptrainer import LoopTrainer


def direction(model, seed):
    """Yield each trained parameter with its noise. The noise is redrawn from the seed, so it is never stored."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            yield parameter, torch.randn(parameter.shape, generator=generator).to(parameter)


class Mezo(LoopTrainer):
    epsilon = 1e-3

    def compute_gradients(self, run, window):
        seed = self.args.seed + self.state.global_step  # Every process gets the same direction.
        losses = []
        for distance in (self.epsilon, -2 * self.epsilon):
            for parameter, noise in direction(self.model, seed):
                parameter.data += distance * noise
            losses.append(self.window_loss(run, window))
        slope = (losses[0] - losses[1]) / (2 * self.epsilon)
        for parameter, noise in direction(self.model, seed):
            parameter.data += self.epsilon * noise
            parameter.grad = slope.to(noise) * noise
        return (losses[0] + losses[1]) / 2


if __name__ == "__main__":
    toy.trainer(Mezo, optim="sgd", learning_rate=1e-3, max_grad_norm=0, max_steps=200, logging_steps=50).train()
