"""What the loop costs a device, as the simulated one counts it: waits and memory."""

import copy
import gc

import pytest
import torch
from ema import Ema
from sam import Sam
from transformers import Trainer, TrainerCallback

from looptrainer import LoopTrainer
from tests.harness.architectures import messages, path_of
from tests.harness.case import Case, isolated, looping
from tests.harness.runs import given
from tests.harness.sessions import fed, opened
from tests.harness.simulated_device import meter

CASE = Case("causal", rows=96).but(max_steps=3, logging_steps=99, dataloader_num_workers=0)


class ThirdUpdate(TrainerCallback):
    """By then the first update's checks are over. It includes fetching the window."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 2:
            gc.collect()
            meter.reset()
        if state.global_step == 3:
            gc.collect()
            self.found = copy.deepcopy(meter)


def measured(case, base):
    third = ThirdUpdate()
    given(case, callbacks=lambda: [third]).train(base)
    return third.found


def ours(waits):
    return {place: count for place, count in waits.items() if place.startswith("looptrainer")}


class OwnLoss(LoopTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].flatten(0, 1), labels)


class ExtraLoss(LoopTrainer):
    def extra_losses(self, inputs, outputs):
        self.record_metric("largest", outputs.logits.max(), reduce="max")
        return {"z": outputs.logits[:, 0].square().mean()}


RUNS = {
    "causal": (CASE, LoopTrainer),
    "classifier": (CASE.but(task="classifier"), LoopTrainer),
    "plain": (CASE.but(task="plain"), LoopTrainer),
    "label smoothing": (CASE.but(label_smoothing_factor=0.1), LoopTrainer),
    "own loss": (CASE, OwnLoss),
    "extra loss": (CASE, ExtraLoss),
    "sam": (CASE, Sam),
    "unpad": (CASE, looping(unpad=True)),
    "unpad, own loss": (CASE, looping(OwnLoss, unpad=True)),
}


@pytest.mark.parametrize("name", RUNS)
def test_an_update_waits_no_more_often_than_trainer_s_and_never_for_a_micro_batch(name):
    """Trainer waits least without accumulation."""
    case, base = RUNS[name]
    with messages() as said:
        alone, few, many = (measured(case.but(gradient_accumulation_steps=n), base).waits for n in (1, 2, 4))
    trainers = measured(case.but(gradient_accumulation_steps=1), Trainer).waits
    assert alone.total() <= trainers.total() or base is Sam, f"{alone} against {trainers}"  # SAM makes two passes.
    assert ours(few) == ours(many)
    assert ours(few), "the check of the gradient waits once, so the meter must have seen that"
    assert (path_of(said) if said else None) == ("flat" if "unpad" in name else None)


def test_unpad_s_kernels_do_not_grow_with_the_rows():
    few, many = (
        measured(CASE.but(per_device_train_batch_size=n, gradient_accumulation_steps=1), looping(unpad=True))
        for n in (4, 32)
    )
    assert many.kernels <= few.kernels + 10


def test_the_meter_sees_a_wait_in_each_micro_batch():
    class Reading(LoopTrainer):
        def extra_losses(self, inputs, outputs):
            outputs.loss.item()
            return {}

    assert measured(CASE, Reading).waits.total() >= measured(CASE, LoopTrainer).waits.total() + 3


class Shadow:
    """State that is no module, and that keeps the tensors it is given."""

    def __init__(self, model):
        self.values = [parameter.detach().clone() for parameter in model.parameters()]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        assert all(value.device.type == "sim" for value in state["values"])
        self.values = state["values"]


class WithShadow(LoopTrainer):
    def init_state(self, run):
        self.register_state("shadow", Shadow(self.model))


class WithLargeState(LoopTrainer):
    """The state is far larger than a step's activations, as a base model's average is beside LoRA."""

    def init_state(self, run):
        self.large = torch.nn.Linear(500, 500).to(self.args.device)
        self.outside = torch.zeros(10**3, device=self.args.device, requires_grad=True)
        self.register_state("large", self.large)
        self.register_state("second", torch.optim.SGD([self.outside], lr=0.1))


def memory_of(work):
    """What is held after the third update, and the most at any time."""
    gc.unfreeze()
    gc.collect()
    meter.reset()
    before, held = meter.bytes, []
    work(lambda: held.append(gc.collect() * 0 + meter.bytes - before))
    return held[0], meter.peak - before


@pytest.mark.parametrize("base", [looping(background_save=True), Ema, WithShadow, WithLargeState])
def test_a_resumed_run_takes_no_more_memory_than_a_fresh_one(base):
    def run(checkpoint, note):
        class Noting(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 3:
                    note()

        case = CASE.but(save_strategy="steps", save_steps=1, drive=lambda trainer: trainer.train(checkpoint))
        given(case, callbacks=lambda: [Noting()]).train(base)

    fresh = memory_of(lambda note: run(None, note))
    resumed = memory_of(lambda note: run("out/checkpoint-1", note))
    scalars = 256
    assert resumed[0] <= fresh[0] + scalars
    assert resumed[1] <= fresh[1] + scalars


def test_so_does_a_loaded_session():
    def run(loads, note):
        with isolated(), opened(CASE, WithLargeState) as session:
            session.load_state("state") if loads else fed(session, [CASE.data()[:8]]).save_state("state")
            fed(session, [CASE.data()[:8]])
            note()

    fresh, loaded = (memory_of(lambda note, loads=loads: run(loads, note)) for loads in (False, True))
    assert loaded[0] <= fresh[0] + 256
    assert loaded[1] <= fresh[1] + 256
