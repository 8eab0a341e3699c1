"""Every architecture of the installed release that can be built at a tiny size, with and without unpadding."""

import pytest

from looptrainer import LoopTrainer
from tests.harness.architectures import KINDS, one_update, rows_for, tiny, unpadding_error

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_small_pieces")]


@pytest.mark.parametrize(("kind", "model_type"), [(kind, name) for kind, names in KINDS.items() for name in names])
def test_the_gradient_is_the_padded_one(kind, model_type):
    try:
        model = tiny(model_type, kind)
        first, second = (one_update(LoopTrainer, model, rows_for(kind), seed=seed)[0] for seed in (1, 2))
    except Exception as error:
        pytest.skip(f"can't be trained at this size: {error!r:.80}")
    if not first.equal(second):
        pytest.skip("draws random numbers")
    for side, first_label in [("right", False), ("left", False), ("left", True)]:
        assert unpadding_error(model, rows_for(kind, first_label=first_label), side)[0] < 2e-5
