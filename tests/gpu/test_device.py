"""The loop on a device: a CUDA device, the simulated one, or the CPU to rehearse half precision."""

import copy
import json
import math
from functools import partial

import pytest
import torch
from ema import Ema

from looptrainer import LoopTrainer, cli
from tests.compat_matrix.test_recipes import RECIPES, Small, recipe_case, small
from tests.harness.case import Case, isolated, looping
from tests.harness.devices import DEVICE, in_fp16, needs_half_precision
from tests.harness.differential import compare
from tests.harness.oracle import error, flat, plain_loop, sgd_case
from tests.harness.runs import assert_resumes_exactly
from tests.harness.sessions import calls_of, fed, opened
from tests.harness.tasks import TASKS

CASE = Case("causal")
SAVING = {"save_strategy": "steps", "save_steps": 1}
PRECISIONS = pytest.mark.parametrize(
    "precision", ["fp32", *(pytest.param(name, marks=needs_half_precision) for name in ("bf16", "fp16"))]
)


def at(precision, case):
    if precision == "fp16":
        return case.but(fp16=True) if DEVICE == "cuda" else in_fp16(case)
    return case.but(bf16=True) if precision == "bf16" else case


def overflowing(model):
    """The fourth micro-batch's gradient is infinite."""
    count = iter(range(10**6))

    def spoil(module, args, output):
        if module.training and next(count) == 3:
            output.loss.register_hook(partial(torch.mul, other=math.inf))

    model.register_forward_hook(spoil)
    return model


@PRECISIONS
def test_equals_trainer(precision):
    trainer = compare(at(precision, CASE.but(eval_strategy="epoch", save_strategy="epoch"))).trainer
    assert next(trainer.model.parameters()).device.type == DEVICE


@PRECISIONS
@pytest.mark.parametrize("task", TASKS)
def test_equals_a_plain_loop(task, precision):
    case = sgd_case(task, max_steps=3, num_train_epochs=1)
    # The scaler's usual start would skip the first updates.
    trainer = (in_fp16(case, init_scale=2.0**10) if precision == "fp16" else at(precision, case)).train(LoopTrainer)
    assert error(case, trainer.model, plain_loop(case)[0]) < (1e-3 if precision == "fp32" else 5e-2)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_equals_plain_torch(recipe, monkeypatch):
    oracle, changes = RECIPES[recipe]
    case = recipe_case(1, 4, **changes)
    expected = oracle(case, 1)
    monkeypatch.setattr(Small, "teacher", copy.deepcopy(Small.teacher).to(DEVICE))
    assert error(case, case.train(small(recipe)).model, expected) < 5e-3


def test_gradcache_draws_the_same_dropout_in_both_passes():
    recipe = next(each for each in RECIPES if each.__name__ == "GradCache")

    class Whole(LoopTrainer):
        def loss_and_metrics(self, model, inputs):
            pairs = torch.cat([model(row[None]) for row in inputs["input_ids"]])
            return -(pairs[:, 0] @ pairs[:, 1].T).log_softmax(1).diagonal().mean(), {}

    def with_dropout(model):
        model = RECIPES[recipe][1]["wrap"](model)
        model.dropout.p = 0.3
        return model

    case = recipe_case(1, 4, **RECIPES[recipe][1]).but(wrap=with_dropout, max_steps=2)
    assert error(case, case.train(small(recipe)).model, case.train(Whole).model) < 1e-3


class Rewritten(LoopTrainer):
    def run_epoch(self, run):
        for window in self.windows(run):
            self.run_step(run, window)

    def compute_gradients(self, run, window):
        batches = map(self._prepare_inputs, window.batches)
        return sum(self.backward(run.model(**batch).loss, batch) for batch in batches)

    def clip_gradients(self, run):
        return torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1e6)

    def optimizer_step(self, run, window):
        for parameter in self.model.parameters():
            parameter.data -= 0.1 * parameter.grad


def test_rewritten_phases():
    case = sgd_case("causal")
    assert error(case, case.train(Rewritten).model, plain_loop(case)[0]) < 1e-3


@PRECISIONS
def test_an_infinite_gradient_is_skipped(precision):
    trainer = at(precision, CASE.but(wrap=overflowing, optim="adamw_torch")).train(LoopTrainer)
    assert trainer.lr_scheduler.last_epoch < trainer.state.global_step
    assert trainer.state.log_history[-1].get("skipped_updates") == (None if precision == "fp16" else 1)
    assert flat(trainer.model).isfinite().all()


@PRECISIONS
@pytest.mark.parametrize("base", [LoopTrainer, looping(background_save=True), Ema], ids=["plain", "background", "ema"])
def test_a_resume_with_dropout_is_exact(base, precision):
    assert_resumes_exactly(at(precision, CASE.but(**SAVING)), base, steps=[1, 3, 4])


def test_a_replay_has_the_same_dropout():
    class Twice(LoopTrainer):
        def compute_gradients(self, run, window):
            super().compute_gradients(run, window)
            self.zero_gradients(run)
            return super().compute_gradients(run, window)

    assert torch.equal(flat(CASE.train(Twice).model), flat(CASE.train(LoopTrainer).model))


def test_an_evaluation_leaves_the_dropout_alone():
    class Noisy(LoopTrainer):
        def extra_losses(self, inputs, outputs):
            return {"noise": (outputs.logits * torch.rand_like(outputs.logits)).mean()}

    evaluating = CASE.but(eval_strategy="steps", eval_steps=2)
    assert torch.equal(flat(evaluating.train(Noisy).model), flat(CASE.train(Noisy).model))


@pytest.fixture
def _tf32_undone():
    """Trainer turns it on for the whole process when it compiles a model on a GPU."""
    is_new = hasattr(torch.backends, "fp32_precision")
    owner, name = (torch.backends, "fp32_precision") if is_new else (torch.backends.cuda.matmul, "allow_tf32")
    before = getattr(owner, name)
    yield
    setattr(owner, name, before)


@pytest.mark.usefixtures("_tf32_undone")
@pytest.mark.skipif(DEVICE == "sim", reason="nothing compiles for the simulated device")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"] if DEVICE == "cuda" else [None])
def test_torch_compile(mode):
    """`reduce-overhead` replays CUDA graphs, with which not even Trainer can accumulate."""
    torch._dynamo.reset()
    compiling = {"torch_compile_mode": mode} if mode else {"torch_compile_backend": "eager"}
    case = sgd_case("plain", rows=24, gradient_accumulation_steps=1 if mode == "reduce-overhead" else 3)
    trainer = case.but(torch_compile=True, **compiling).train(LoopTrainer)
    expected, losses = plain_loop(case)
    assert hasattr(trainer.model_wrapped, "_orig_mod")
    assert error(case, trainer.model, expected) < 2e-2  # Trainer turns TF32 on for a compiled model.
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-2)


def test_a_session_equals_a_plain_loop():
    case = sgd_case("causal")
    with isolated():
        session = fed(opened(case), calls_of(case), call_size=5)
    assert error(case, session.model, plain_loop(case)[0]) < 1e-3


@PRECISIONS
def test_a_session_goes_on_with_the_device_s_generator(precision):
    case, rows = at(precision, CASE), CASE.data()
    with isolated():
        first, second = fed(opened(case), [rows]), opened(case)
        first.forward_backward(rows[:5])
        first.save_state("state")
        second.load_state("state")
        assert torch.equal(flat(fed(first, [rows]).model), flat(fed(second, [rows]).model))
        second.export_weights("model")


def test_the_doctor_checks_the_device(capsys):
    with isolated():
        status, report = cli.main(["doctor", "--json"]), json.loads(capsys.readouterr().out)
    assert status == 0, report["checks"]
    assert (f"{DEVICE}, fp32, unpad" in [check["name"] for check in report["checks"]]) == (DEVICE != "cpu")
