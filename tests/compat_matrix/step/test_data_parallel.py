"""Under DataParallel, with two GPUs that are simulated on the CPU, a window has the gradient that it has on one."""

import pytest
import torch

from looptrainer import LoopTrainer, compat
from tests.compat_matrix.step.test_loss_weighting import case_of
from tests.harness import losses
from tests.harness.oracle import error, flat

pytestmark = pytest.mark.skipif(not compat.FEATURES.item_count, reason="each GPU then has a mean of its own")


def on_two_halves(self, **inputs):
    def half(index):
        return {name: each.chunk(2)[index] if torch.is_tensor(each) else each for name, each in inputs.items()}

    first, second = (self.module(**half(index)) for index in range(2))
    names = [name for name in ("loss", "logits") if name in first]
    return type(first)(**{name: torch.cat(torch.atleast_1d(first[name], second[name])) for name in names})


class WithExtraLoss(LoopTrainer):
    def extra_losses(self, inputs, outputs):
        return {"first": outputs.logits[:, 0].square().mean()}


@pytest.mark.parametrize("base", [LoopTrainer, WithExtraLoss])
@pytest.mark.parametrize(
    "options",
    [{}, {"steps": 1}, {"label_smoothing_factor": 0.1}, {"average_tokens_across_devices": False}],
    ids=str,
)
def test_two_gpus_train_as_one(monkeypatch, base, options):
    monkeypatch.setattr(torch.nn.DataParallel, "forward", on_two_halves)

    class OnTwo(base):
        def train(self, *args, **kwargs):
            self.args._n_gpu, self.args.per_device_train_batch_size = 2, 2
            return super().train(*args, **kwargs)

    case = case_of(losses.rows(16), size=4, **{"steps": 2, **options})
    one, two = case.train(base), case.train(OnTwo)
    assert isinstance(two.model_wrapped, torch.nn.DataParallel)
    assert error(case, flat(two.model), one.model) < 1e-4
    assert two.state.log_history[-1]["train_loss"] == pytest.approx(one.state.log_history[-1]["train_loss"], rel=1e-4)
