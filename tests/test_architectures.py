"""Every architecture of the installed release that can be built at a tiny size: unpadding it, and loading it."""

import copy

import pytest
import torch
from transformers import Trainer

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.architectures import KINDS, one_update, rows_for, tiny, tree_rows, unpadding_error
from tests.harness.case import DEFAULTS, isolated

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_small_pieces")]


class PassingOn(LoopTrainer):
    """To unpad, this is a loss of the user's."""

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


@pytest.mark.parametrize(("kind", "model_type"), [(kind, name) for kind, names in KINDS.items() for name in names])
def test_the_gradient_is_the_padded_one(kind, model_type):
    try:
        model = tiny(model_type, kind)
        first, second = (one_update(Trainer, model, rows_for(kind), seed=seed)[0] for seed in (1, 2))
    except Exception as error:
        pytest.skip(f"Trainer can't train it at this size: {error!r:.80}")
    if not first.equal(second):
        pytest.skip("draws random numbers")
    for side, first_label in [("right", False), ("left", False), ("left", True)]:
        assert unpadding_error(model, rows_for(kind, first_label=first_label), side)[0] < 2e-5
    for side, base in [("left", LoopTrainer), ("right", PassingOn)]:
        assert unpadding_error(model, tree_rows(0, kind), side, base)[0] < 2e-5


@pytest.mark.parametrize(("kind", "model_type"), [(kind, name) for kind, names in KINDS.items() for name in names])
def test_what_trainer_saves_is_loaded(kind, model_type):
    with isolated():
        try:
            saved = tiny(model_type, kind)
            Trainer(copy.deepcopy(saved), stock.arguments(**DEFAULTS)).save_model("saved")
        except Exception as error:
            pytest.skip(f"Trainer can't save it at this size: {error!r:.80}")
        model = copy.deepcopy(saved)
        for name, parameter in model.named_parameters():
            if name not in (model._keys_to_ignore_on_save or ()):
                parameter.data.zero_()
        LoopTrainer(model, stock.arguments(**DEFAULTS))._load_from_checkpoint("saved")
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0, equal_nan=True)
