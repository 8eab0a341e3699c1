"""An optimizer or a schedule that the run rebuilds; and the generators and the scaler that Trainer may not save."""

import random

import pytest
import torch
from transformers import TrainerCallback
from two_stages import TwoStages, head_only

from looptrainer import LoopTrainer
from tests.harness.case import isolated
from tests.harness.oracle import ACROSS, descend, error, flat, gradients_of, sgd_case, window_loss, windows_of
from tests.harness.ranks import on_ranks
from tests.harness.runs import SAVING, assert_resumes_exactly, crashed, given, resumed, same_weights
from tests.harness.sessions import fed, opened

EIGHT = SAVING.but(max_steps=8, save_steps=1)
NEEDS_SCALER = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="a scaler on the CPU: from torch 2.3")


class Recipe(TwoStages):
    first_steps = 3


def new_optimizer(trainer):
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.02, momentum=0.9)
    trainer.lr_scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(trainer.optimizer, 5)


def new_schedule(trainer):
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda step: 0.5**step)


def new_group(trainer):
    trainer.model.layers[0].requires_grad_(True)
    trainer.optimizer.add_param_group({"params": list(trainer.model.layers[0].parameters()), "initial_lr": 0.01})
    trainer.lr_scheduler.base_lrs.append(0.01)
    trainer.lr_scheduler.lr_lambdas.append(lambda step: 1.0)


def changing(change, on_resume):
    class Changes(LoopTrainer):
        def init_state(self, run):
            super().init_state(run)
            if on_resume and self.state.global_step > 3:
                change(self)

        def run_step(self, run, window):
            if self.state.global_step == 3:
                change(self)
            super().run_step(run, window)

    return Changes


PARTLY_FROZEN = EIGHT.but(wrap=lambda model: (model.layers[0].requires_grad_(False), model)[1])
CHANGES = pytest.mark.parametrize("change", [new_optimizer, new_schedule, new_group])


@CHANGES
def test_what_init_state_rebuilds_gets_the_saved_state(change):
    base = changing(change, on_resume=True)
    uninterrupted = assert_resumes_exactly(PARTLY_FROZEN, base, steps=[3, 4, 6])
    assert same_weights(resumed(PARTLY_FROZEN, "from-4/checkpoint-6", base), uninterrupted)


@CHANGES
def test_otherwise_the_resume_is_refused_with_the_fix(change):
    base = changing(change, on_resume=False)
    assert_resumes_exactly(PARTLY_FROZEN, base, steps=[3])
    with pytest.raises(ValueError, match=r"checkpoint-5 can't be resumed as it is: .* override of init_state"):
        resumed(PARTLY_FROZEN, "whole/checkpoint-5", base)


def test_an_optimizer_that_is_replaced_before_the_first_step():
    class Own(LoopTrainer):
        def prepare(self, run):
            super().prepare(run)
            new_optimizer(self)

    assert_resumes_exactly(EIGHT, Own, steps=[2])


def test_a_layer_that_was_frozen_during_the_run_stays_frozen():
    assert_resumes_exactly(EIGHT, changing(lambda t: t.model.layers[0].requires_grad_(False), False), steps=[5])


def test_callbacks_see_the_new_optimizer_and_schedule():
    seen = []

    class Looking(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, lr_scheduler, **kwargs):
            seen.append((type(optimizer).__name__, type(lr_scheduler).__name__))

        on_log = on_step_begin

    given(EIGHT.but(logging_steps=4), callbacks=lambda: [Looking()]).train(changing(new_optimizer, False))
    assert [pair == ("SGD", "CosineAnnealingLR") for pair in seen] == [False] * 3 + [True] * 8


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_recipe_matches_plain_torch_and_resumes(ranks):
    case = sgd_case("causal", rows=28, per_device_train_batch_size=2, gradient_accumulation_steps=2, **ACROSS)
    case = case.but(wrap=head_only, save_strategy="steps", save_steps=2)
    model = case.model()
    for step, window in enumerate(windows_of(case, ranks)):
        parameters = [
            each for each in model.requires_grad_(True).parameters() if step >= 3 or each is model.lm_head.weight
        ]
        descend(parameters, gradients_of(window_loss(case, model, window, ranks=ranks), parameters))
    for weights in on_ranks(ranks, lambda rank: flat(assert_resumes_exactly(case, Recipe, steps=[2, 4]).model)):
        assert error(case, weights, model) < 1e-5


def test_a_session_rebuilds_it_in_init_state_too():
    case, rows = SAVING.but(task="causal", wrap=head_only), SAVING.but(task="causal").data()
    with isolated():
        first = fed(opened(case, Recipe), [rows[:4]] * 4)
        first.save_state("state")
        second = opened(case, Recipe)
        second.load_state("state")
        assert same_weights(fed(first, [rows[4:8]] * 2), fed(second, [rows[4:8]] * 2))


def test_it_is_kept_when_the_batch_size_is_lowered():
    momenta = {}

    class RunsOut(changing(new_optimizer, on_resume=True)):
        def compute_gradients(self, run, window):
            if self.state.global_step == 5:
                state = self.optimizer.state[next(self.model.parameters())]
                momenta[len(momenta)] = state["momentum_buffer"].clone(), self.lr_scheduler.last_epoch
                if len(momenta) == 1:
                    raise RuntimeError("CUDA out of memory.")
            return super().compute_gradients(run, window)

    EIGHT.but(auto_find_batch_size=True).train(RunsOut)
    torch.testing.assert_close(momenta[0], momenta[1], atol=0, rtol=0)


def with_scaler(case):
    def drive(trainer):
        trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        trainer.accelerator.prepare_model = lambda model, **options: model  # The arithmetic stays in float32.
        trainer._save_scaler = trainer._load_scaler = lambda folder: None  # Releases before 4.49 have neither.
        case.drive(trainer)

    return case.but(drive=drive)


@NEEDS_SCALER
def test_the_scaler_is_saved_and_applies_to_a_new_optimizer():
    base = changing(new_optimizer, on_resume=True)
    uninterrupted = with_scaler(EIGHT).train(base)
    assert uninterrupted.accelerator.scaler.get_scale() == 64
    torch.testing.assert_close(flat(uninterrupted.model), flat(EIGHT.but(output_dir="unscaled").train(base).model))
    again = with_scaler(EIGHT.but(seed=9, drive=lambda trainer: trainer.train("out/checkpoint-5"))).train(base)
    assert again.accelerator.scaler.get_scale() == 64


def test_generators_that_the_trainer_a_module_or_a_callback_keeps_are_saved():
    class Dice(TrainerCallback):
        def __init__(self):
            self.dice = random.Random(1)

    class Noisy(LoopTrainer):
        def __init__(self, **arguments):
            self.callback = Dice()
            super().__init__(**arguments, callbacks=[self.callback])
            self.generator, self.model.layers.generator = (torch.Generator().manual_seed(seed) for seed in (1, 2))

        def extra_losses(self, inputs, outputs):
            draws = [torch.rand((), generator=each.generator) for each in (self, self.model.layers)]
            return {"noise": outputs["logits"].mean() * (sum(draws) + self.callback.dice.random())}

    assert_resumes_exactly(EIGHT, Noisy, steps=[3])


@pytest.mark.parametrize("length", [{"max_steps": 32}, {"num_train_epochs": 5}])
@pytest.mark.parametrize("step", [4, 5, 7])
@pytest.mark.parametrize(("before", "after"), [(8, 32), (32, 8), (16, 24)])
def test_a_run_resumed_on_more_or_less_data_goes_on_to_its_last_step(before, after, step, length):
    case = SAVING.but(save_steps=1, **length)
    crashed(case.but(rows=before), step)
    trainer = resumed(case.but(rows=after))
    last = length.get("max_steps", 5 * after // 4)
    assert (trainer.state.global_step, trainer.state.max_steps) == (last, last)
    again = resumed(case.but(rows=after, output_dir="again"), f"out/checkpoint-{last - 2}")
    assert same_weights(again, trainer)


def test_on_much_less_data_the_remaining_epochs_are_trained():
    case = SAVING.but(save_steps=1, num_train_epochs=4)
    crashed(case.but(rows=32), 11)
    state = resumed(case.but(rows=8)).state
    assert (state.global_step, state.max_steps, state.epoch) == (15, 15, 4)
