"""A plain torch loop, for where stock is wrong or has nothing to compare with."""

import torch

from tests.harness import stock
from tests.harness.case import PLAIN_SGD, Case
from tests.harness.tasks import collate

RATE = PLAIN_SGD["learning_rate"]
ACROSS = {"average_tokens_across_devices": True} if "average_tokens_across_devices" in stock.OPTIONS else {}


def flat(model):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()])


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def in_order(base):
    """A subclass that reads its rows in order, so that the oracle knows the windows without asking the loop."""

    class InOrder(base):
        def _get_train_sampler(self, *args, **kwargs):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    return InOrder


def sgd_case(task, **changes):
    """With these settings an update is just `weights -= RATE * gradient`."""
    return Case(task, {**PLAIN_SGD, "logging_steps": 1}, dropout=0.0, subclass=in_order).but(**changes)


def windows_of(case, ranks=1):
    """Each window as a list of micro-batches, each of which is a list of rows."""
    batches = chunks(case.data(), case.option("per_device_train_batch_size"))
    return chunks(batches, case.option("gradient_accumulation_steps") * ranks) * case.option("num_train_epochs")


def model_loss(model, batch):
    return model(**batch)["loss"]


def window_loss(case, model, window, loss=model_loss, ranks=1):
    """`window` holds the micro-batches of all processes. Its loss is that of one large batch."""
    return loss(model, collate([row for batch in window for row in batch]))


def descend(parameters, gradients, rate=RATE):
    with torch.no_grad():
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter -= rate * gradient


def gradients_of(loss, parameters):
    found = torch.autograd.grad(loss, parameters, allow_unused=True)
    return [
        torch.zeros_like(p) if gradient is None else gradient for p, gradient in zip(parameters, found, strict=True)
    ]


def plain_loop(case, windows=None, loss=model_loss, ranks=1):
    """The trained model, and each update's loss."""
    model, losses = case.model().train(), []
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for window in windows_of(case, ranks) if windows is None else windows:
        value = window_loss(case, model, window, loss, ranks)
        descend(parameters, gradients_of(value, parameters))
        losses.append(value.item())
    return model, losses


def error(case, model, expected):
    """The distance from the expected weights, over the size of the expected update."""
    got = model if torch.is_tensor(model) else flat(model)
    return ((got - flat(expected)).norm() / (flat(expected) - flat(case.model())).norm()).item()
