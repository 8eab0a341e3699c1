"""A second pass over a window, `window_loss`, and closures."""

import pytest
import torch

from looptrainer import LoopTrainer
from tests.harness import oracle, stock
from tests.harness.case import Case
from tests.harness.differential import observe
from tests.harness.oracle import ACROSS, error, flat, plain_loop, sgd_case, windows_of
from tests.harness.ranks import on_ranks


class Noisy(LoopTrainer):
    """Prepares inputs at random, as a trainer that generates them does, and records a sum."""

    preparations = 0

    def _prepare_inputs(self, inputs):
        self.preparations += 1
        ids = inputs["input_ids"]
        return super()._prepare_inputs({**inputs, "input_ids": ids.where(torch.rand(ids.shape) > 0.2, 1)})

    def compute_loss(self, model, inputs, *args, **kwargs):
        self.record_metric("rows", len(inputs["input_ids"]), reduce="sum")
        return super().compute_loss(model, inputs, *args, **kwargs)


class Twice(Noisy):
    def compute_gradients(self, run, window):
        first = super().compute_gradients(run, window)
        self.zero_gradients(run)
        second = super().compute_gradients(run, window)
        assert first == second
        return second


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_second_pass_is_the_first_again_and_counts_nothing(checkpointing):
    options = {"gradient_checkpointing": checkpointing}
    case = Case("causal", options | ({"include_num_input_tokens_seen": True} if stock.since("4.36") else {}))
    twice, once = (observe(case, trainer, ignore=["gradients"]) for trainer in (Twice, Noisy))
    assert twice.observed == once.observed
    assert twice.trainer.preparations == once.trainer.preparations == 14
    assert sum(twice.logged("rows")) == 52


@pytest.mark.parametrize("change", ["in place", "by key", "in training_step"])
def test_inputs_changed_between_passes_are_not_served_stale(change):
    class Doubling(LoopTrainer):
        second = False

        def _prepare_inputs(self, inputs):
            return {key: value.clone() for key, value in inputs.items()}  # as a move to a GPU does

        def training_step(self, model, inputs, *count):
            if self.second and change == "in training_step":
                inputs["x"] = inputs["x"] * 2
            return super().training_step(model, inputs, *count)

        def compute_gradients(self, run, window):
            self.second = False
            super().compute_gradients(run, window)
            self.zero_gradients(run)
            self.second = True
            for batch in window.batches:
                if change != "in training_step":
                    batch["x"] = batch["x"].mul_(2) if change == "in place" else batch["x"] * 2
            return super().compute_gradients(run, window)

    case = sgd_case("plain")
    expected, _ = plain_loop(case, loss=lambda model, batch: model(batch["x"] * 2, batch["labels"])["loss"])
    assert error(case, case.train(Doubling).model, expected) < 1e-5


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("task", ["plain", "causal", "classifier"])
def test_window_loss_has_no_dropout_and_leaves_no_trace(task, ranks):
    case = sgd_case(task, rows=28, per_device_train_batch_size=2, dropout=0.3, **ACROSS)

    class Peeking(LoopTrainer):
        def compute_gradients(self, run, window):
            loss = self.window_loss(run, window)
            assert not loss.requires_grad
            assert run.model.training
            rows = windows_of(case, ranks)[self.state.global_step]
            assert loss.item() == pytest.approx(oracle.window_loss(case, self.model.eval(), rows, ranks=ranks).item())
            return super().compute_gradients(run, window)

    def work(rank):
        return torch.equal(flat(case.train(Peeking).model), flat(case.train(LoopTrainer).model))

    assert all(on_ranks(ranks, work))


def test_a_method_with_no_backward_pass_records_its_metrics_once():
    class Looking(Noisy):
        def compute_gradients(self, run, window):
            assert self.window_loss(run, window) == self.window_loss(run, window)
            return 0.0

    assert sum(observe(Case("causal"), Looking).logged("rows")) == 52


class OwnClosure(LoopTrainer):
    def optimizer_step(self, run, window):
        def closure():
            self.zero_gradients(run)
            return self.compute_gradients(run, window)

        self.optimizer.step(closure)


@pytest.mark.parametrize(("trainer", "ranks"), [(LoopTrainer, 1), (OwnClosure, 1), (OwnClosure, 2)])
def test_lbfgs(trainer, ranks):
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def double(model):
        model.register_forward_pre_hook(lambda m, a, k: (a, {n: v.double() for n, v in k.items()}), with_kwargs=True)
        return model.double()

    case = sgd_case("plain", rows=28, per_device_train_batch_size=2, num_train_epochs=1, wrap=double)
    case = case.but(extras=lambda model: {"optimizers": (lbfgs(model), None)})
    expected = case.model()
    optimizer = lbfgs(expected)
    for window in windows_of(case, ranks):

        def closure(window=window):
            optimizer.zero_grad()
            loss = oracle.window_loss(case, expected, window)
            loss.backward()
            return loss

        optimizer.step(closure)
    for weights in on_ranks(ranks, lambda rank: flat(case.train(trainer).model)):
        assert error(case, weights, expected) < 1e-5
