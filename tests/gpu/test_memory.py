"""A real lack of memory. Without a CUDA device, the error is raised by hand."""

import pytest
import torch

from looptrainer import LoopTrainer
from tests.harness.case import looping
from tests.harness.devices import DEVICE
from tests.harness.oracle import error, plain_loop, sgd_case

CASE = sgd_case("causal", max_steps=2, num_train_epochs=1)


def fitting(most_rows, where):
    """Asks for twice the device's memory in any pass of more rows."""

    def ask_for_too_much(*_):
        if DEVICE != "cuda":
            raise RuntimeError("CUDA out of memory.")
        torch.empty(2 * torch.cuda.get_device_properties(0).total_memory, dtype=torch.uint8, device=DEVICE)

    def wrap(model):
        def check(module, args, output):
            if module.training and len(output) > most_rows:
                output.register_hook(ask_for_too_much) if where == "backward" else ask_for_too_much()

        model.get_input_embeddings().register_forward_hook(check)
        return model

    return wrap


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_window_that_does_not_fit_is_split(where, caplog):
    if DEVICE == "sim" and where == "backward":
        pytest.skip("an error in its backward pass ends the process")
    trainer = CASE.but(wrap=fitting(2, where)).train(looping(split_on_oom=True))
    assert "in pieces of at most 2 rows" in caplog.text
    assert error(CASE, trainer.model, plain_loop(CASE.but(rows=24))[0]) < 1e-3


def test_a_batch_size_that_fits_is_found():
    trainer = CASE.but(wrap=fitting(2, "forward"), auto_find_batch_size=True).train(LoopTrainer)
    assert (trainer.state.global_step, trainer._train_batch_size) == (2, 2)
