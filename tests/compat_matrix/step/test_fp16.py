"""Under fp16 every optimizer and override gets true gradients, and a run that only overflows is no success."""

import copy
import math

import pytest
import torch
from ema import Ema
from mezo import Mezo
from two_stages import TwoStages, head_only

from looptrainer import LoopTrainer
from tests.compat_matrix.step.test_nonfinite import logged, spoiling
from tests.compat_matrix.test_recipes import RECIPES, Small, recipe_case, small
from tests.harness import stock
from tests.harness.case import isolated, looping
from tests.harness.devices import DEVICE, in_fp16, needs_scaler
from tests.harness.differential import compare
from tests.harness.oracle import RATE, descend, error, flat, plain_loop, sgd_case
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import assert_resumes_exactly
from tests.harness.sessions import calls_of, fed, opened

pytestmark = needs_scaler
CASE = sgd_case("plain")
ROUNDING = 1e-2
SAFE = {"init_scale": 2.0**10, "growth_interval": 2}  # It never overflows here, and it changes during the run.


class TwoShortStages(TwoStages):
    first_steps = 2


@pytest.mark.parametrize("recipe", [*RECIPES, Ema, TwoShortStages])
def test_a_recipe_matches_its_run_in_fp32(recipe, monkeypatch):
    monkeypatch.setattr(Small, "teacher", copy.deepcopy(Small.teacher).to(DEVICE))
    changes = RECIPES[recipe][1] if recipe in RECIPES else {"wrap": head_only} if recipe is TwoShortStages else {}
    case = recipe_case(1, 4, **changes, max_grad_norm=100.0)
    exact, half = (each.train(small(recipe)) for each in (case, in_fp16(case, **SAFE)))
    # MeZO divides the difference of two rounded losses by 2e-3.
    rounding = 0.1 if recipe is Mezo else ROUNDING
    assert error(case, half.model, exact.model) < rounding
    assert logged(half, "loss") == pytest.approx(logged(exact, "loss"), rel=ROUNDING)
    if stock.since("4.38") and recipe is not Mezo:
        assert logged(half, "grad_norm") == pytest.approx(logged(exact, "grad_norm"), rel=rounding)


class BiasesApart(LoopTrainer):
    """The second optimizer is not registered, so nothing but the model's parameters leads to its gradients."""

    def prepare(self, run):
        self.optimizer = torch.optim.SGD([p for p in self.model.parameters() if p.ndim > 1], lr=RATE)
        super().prepare(run)
        self.others = [torch.optim.SGD([p for p in self.model.parameters() if p.ndim == 1], lr=RATE)]

    def optimizer_step(self, run, window):
        super().optimizer_step(run, window)
        self.others[0].step()


class PreparedByAccelerate(BiasesApart):
    def prepare(self, run):
        super().prepare(run)
        self.others = [self.accelerator.prepare(self.others[0])]


class AsTorchAdvises(BiasesApart):
    def optimizer_step(self, run, window):
        for optimizer in (self.optimizer, *self.others):
            self.accelerator.scaler.unscale_(optimizer)
            self.accelerator.scaler.step(optimizer)
        self.accelerator.scaler.update()


class ClipsByHand(LoopTrainer):
    def clip_gradients(self, run):
        return torch.nn.utils.clip_grad_norm_(self.model.parameters(), 100.0)


class UnscalesByHand(LoopTrainer):
    def clip_gradients(self, run):
        for parameter in self.model.parameters():
            parameter.grad /= self.accelerator.scaler.get_scale()


class UnscalesEarly(LoopTrainer):
    def compute_gradients(self, run, window):
        super().compute_gradients(run, window)
        self.accelerator.unscale_gradients()
        loss = super().compute_gradients(run, window)
        for parameter in self.model.parameters():
            parameter.grad /= 2
        return loss


class WritesTrueGradients(BiasesApart):
    def compute_gradients(self, run, window):
        loss = super().compute_gradients(run, window)
        for parameter in self.model.parameters():
            parameter.grad = parameter.grad.clamp(-50, 50) - 1
        sum(parameter.sum() for parameter in self.model.parameters()).backward()
        return loss


class RunsAgainInTheUpdate(LoopTrainer):
    def optimizer_step(self, run, window):
        self.compute_gradients(run, window)
        descend(self.model.parameters(), [parameter.grad / 2 for parameter in self.model.parameters()])


class MakesItsOwnGradients(LoopTrainer):
    def compute_gradients(self, run, window):
        total, rows = 0, sum(len(batch["x"]) for batch in window.batches)
        for batch in window.batches:
            loss = run.model(**batch)["loss"] * len(batch["x"]) / rows
            found = torch.autograd.grad(loss, list(self.model.parameters()))
            for parameter, gradient in zip(self.model.parameters(), found, strict=True):
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
            total += loss.detach()
        return total


OVERRIDES = [BiasesApart, PreparedByAccelerate, AsTorchAdvises, ClipsByHand, UnscalesByHand, UnscalesEarly]


@pytest.mark.parametrize("clip", [0.0, 100.0])
@pytest.mark.parametrize("base", [*OVERRIDES, WritesTrueGradients, RunsAgainInTheUpdate, MakesItsOwnGradients])
def test_an_override_gets_true_gradients(base, clip):
    trainer = in_fp16(CASE.but(max_grad_norm=clip), **SAFE).train(base)
    assert error(CASE, trainer.model, plain_loop(CASE)[0]) < ROUNDING
    assert base is RunsAgainInTheUpdate or trainer.accelerator.scaler.get_scale() == 2.0 ** (
        10 if base is MakesItsOwnGradients else 13
    )


def test_a_parameter_outside_the_model_gets_a_true_gradient():
    class Shifted(LoopTrainer):
        def init_state(self, run):
            self.shift = torch.zeros((), device=self.args.device, requires_grad=True)
            self.second = torch.optim.SGD([self.shift], lr=1.0)

        def extra_losses(self, inputs, outputs):
            return {"shift": 3 * self.shift}

        def optimizer_step(self, run, window):
            self.second.step()
            self.second.zero_grad()

    assert in_fp16(CASE, **SAFE).train(Shifted).shift.item() == pytest.approx(-3 * 6)


class Adversarial(LoopTrainer):
    """Another network is stepped inside `compute_gradients`."""

    spoilt = ()

    def init_state(self, run):
        self.weight = torch.zeros((), device=self.args.device, requires_grad=True)
        self.others = {"critic": torch.optim.SGD([self.weight], lr=1.0)}

    def train_critic(self):
        self.accelerator.backward(self.weight * (math.inf if self.state.global_step in self.spoilt else 3))
        self.others["critic"].step()
        self.others["critic"].zero_grad()

    def compute_gradients(self, run, window):
        loss = super().compute_gradients(run, window)
        self.train_critic()
        return loss


def test_an_optimizer_may_be_stepped_in_any_phase():
    class AlsoAfterwards(Adversarial):
        def run_step(self, run, window):
            step = self.begin_step(run, window)
            step.loss = self.compute_gradients(run, window)
            self.apply_gradients(run, step)
            self.train_critic()
            self.end_step(run, step)

    trainer = in_fp16(CASE, init_scale=64.0).train(AlsoAfterwards)
    assert trainer.weight.item() == pytest.approx(-3 * 12)
    assert error(CASE, trainer.model, plain_loop(CASE)[0]) < ROUNDING


def test_and_skips_an_overflow_there():
    trainer = in_fp16(CASE, init_scale=64.0).train(type("Spoilt", (Adversarial,), {"spoilt": {2}}))
    assert (trainer.weight.item(), trainer.accelerator.scaler.get_scale()) == (-3 * 5, 32)


def test_gradients_may_be_kept_for_the_next_step():
    class EveryOther(LoopTrainer):
        def optimizer_step(self, run, window):
            return super().optimizer_step(run, window) if self.state.global_step % 2 else False

        def zero_gradients(self, run):
            if self.state.global_step % 2:
                super().zero_gradients(run)

    assert error(CASE, in_fp16(CASE, **SAFE).train(EveryOther).model, CASE.train(EveryOther).model) < ROUNDING


def test_an_overflow_in_the_second_optimizer_s_gradient_skips_both():
    case = in_fp16(CASE.but(wrap=spoiling({0}, math.inf, "last bias"), max_steps=2), **SAFE)
    trainer = case.train(BiasesApart)
    expected = plain_loop(CASE, [[batch] for batch in calls_of(CASE)[1:2]])[0]
    assert error(CASE, trainer.model, expected) < ROUNDING
    assert (trainer.accelerator.scaler.get_scale(), trainer.lr_scheduler.last_epoch) == (2.0**9, 1)


def test_a_later_pass_that_overflows_is_made_again_without_the_scale():
    class Steep(RunsAgainInTheUpdate):
        def optimizer_step(self, run, window):
            hook = self.model.layers[0].bias.register_hook(lambda g: torch.where(g.abs().max() > 50, math.inf, g))
            super().optimizer_step(run, window)
            hook.remove()

    case = CASE.but(max_steps=1)
    trainer = in_fp16(case, init_scale=2.0**12).train(Steep)
    assert error(case, trainer.model, case.train(LoopTrainer).model) < ROUNDING
    assert trainer.accelerator.scaler.get_scale() == 2.0**11


@pytest.mark.parametrize("optimizer", ["adamw_torch", pytest.param("adamw_torch_fused", marks=stock.needs("4.46", ""))])
def test_overflows_are_skipped_as_on_trainer(optimizer):
    case = in_fp16(CASE.but(optim=optimizer, max_grad_norm=1.0), init_scale=2.0**26, backoff_factor=2.0**-6)
    trainer = compare(case).trainer
    assert trainer.accelerator.scaler.get_scale() < 2.0**26
    assert trainer.accelerator.optimizer_step_was_skipped is False


@pytest.mark.skipif(DEVICE != "cpu", reason="the processes are forked")
def test_an_overflow_on_one_process_lowers_the_scale_on_all():
    class Spoiling(LoopTrainer):
        def init_state(self, run):
            self.own = torch.zeros(1, requires_grad=True)
            self.second = torch.optim.SGD([self.own], lr=0.1)

        def compute_gradients(self, run, window):
            self.own.grad = torch.tensor(
                [math.inf if (self.args.process_index, self.state.global_step) == (1, 0) else 0.0]
            )
            return super().compute_gradients(run, window)

    case = in_fp16(CASE.but(max_steps=2), init_scale=1024.0)
    assert on_two_ranks(lambda rank: case.train(Spoiling).accelerator.scaler.get_scale()) == [512, 512]


def test_the_scaler_s_state_has_the_real_scale_during_the_update():
    class Saving(LoopTrainer):
        def optimizer_step(self, run, window):
            self.saved = self.accelerator.scaler.state_dict()

    assert in_fp16(CASE.but(max_steps=1), **SAFE).train(Saving).saved["scale"] == SAFE["init_scale"]


ALL_NAN = CASE.but(wrap=spoiling(range(10**6), where="last bias"), gradient_accumulation_steps=1)


@pytest.mark.parametrize("base", [LoopTrainer, BiasesApart])
@pytest.mark.parametrize(
    ("mode", "steps", "message"),
    [
        ("skip", 5, r"Nothing was learnt in 5 steps.*loss scale.*use bf16"),
        ("raise", 5, "Nothing was learnt in 5 steps"),
        ("skip", 40, r"layers\.3\.bias is not finite .* at step 26, even without fp16's loss scale, which makes 10"),
        ("raise", 40, r"layers\.3\.bias is not finite .* at step 17, even without"),
    ],
)
def test_a_run_whose_every_update_overflows_raises(base, mode, steps, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        in_fp16(ALL_NAN.but(max_steps=steps)).train(looping(base, nonfinite=mode))


def test_so_does_one_that_overflows_from_some_step_on():
    with pytest.raises(RuntimeError, match="even without fp16's loss scale"):
        in_fp16(ALL_NAN.but(wrap=spoiling(range(3, 99)), max_steps=40), init_scale=4.0).train(LoopTrainer)


def test_and_a_session():
    with isolated(), pytest.raises(RuntimeError, match="at step 3, even without fp16's loss scale"):
        fed(opened(in_fp16(ALL_NAN, init_scale=4.0)), calls_of(CASE))


def test_with_the_check_off_an_overflow_is_still_skipped():
    trainer = in_fp16(ALL_NAN.but(max_steps=30)).train(looping(nonfinite="stock"))
    assert torch.equal(flat(trainer.model), flat(CASE.model()))


@pytest.mark.parametrize("base", [LoopTrainer, BiasesApart, UnscalesEarly])
def test_a_session_gets_true_gradients(base):
    with isolated():
        session = fed(opened(in_fp16(CASE, **SAFE), base), calls_of(CASE), call_size=5)
    assert error(CASE, session.model, plain_loop(CASE)[0]) < ROUNDING


def test_a_resume_is_exact():
    recipe = next(each for each in RECIPES if each.__name__ == "TwoOptimizers")
    case = recipe_case(1, 4, **RECIPES[recipe][1], save_strategy="steps", save_steps=1, dropout=0.2)
    assert_resumes_exactly(in_fp16(case, init_scale=2.0**20, backoff_factor=2.0**-5, growth_interval=2), recipe)
