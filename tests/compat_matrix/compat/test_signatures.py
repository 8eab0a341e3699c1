"""Overrides of Trainer's methods with the signature of another release."""

import pytest
import torch
from transformers import Trainer

from looptrainer import LoopTrainer, with_loop
from tests.harness import stock
from tests.harness.case import Case
from tests.harness.differential import observe
from tests.harness.oracle import error, plain_loop, sgd_case
from tests.harness.runs import steps_saved

CASE = Case("plain", {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True})


def old_overrides(base):
    class Old(base):
        def called(self, name):
            vars(self).setdefault("calls", set()).add(name)

        def training_step(self, model, inputs):
            self.called("training_step")
            return super().training_step(model, inputs)

        def compute_loss(self, model, inputs, return_outputs=False):
            self.called("compute_loss")
            return super().compute_loss(model, inputs, return_outputs)

        def log(self, logs):
            self.called("log")
            super().log(logs)

        def get_batch_samples(self, epoch_iterator, num_batches):
            return super().get_batch_samples(epoch_iterator, num_batches)

        def create_optimizer(self):
            self.called("create_optimizer")
            return super().create_optimizer()

        def _get_train_sampler(self):
            self.called("_get_train_sampler")
            return super()._get_train_sampler()

        def _save_checkpoint(self, model, trial, metrics=None):
            self.called("_save_checkpoint")
            super()._save_checkpoint(model, trial, metrics=metrics)

        def _maybe_log_save_evaluate(self, tr_loss, model, trial, epoch, ignore_keys_for_eval):
            self.called("_maybe_log_save_evaluate")
            super()._maybe_log_save_evaluate(tr_loss, model, trial, epoch, ignore_keys_for_eval)

    return Old


class New(LoopTrainer):
    def training_step(self, model, inputs, num_items_in_batch):
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch=num_items_in_batch)

    def log(self, logs, start_time=None):
        super().log(logs, start_time)

    def _get_train_sampler(self, train_dataset=None):
        return super()._get_train_sampler(train_dataset)

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)


OLD = {
    "subclass": old_overrides(LoopTrainer),
    "twice": old_overrides(old_overrides(LoopTrainer)),
    "with_loop": with_loop(old_overrides(Trainer)),
}


@pytest.mark.parametrize("own", [*OLD.values(), New], ids=[*OLD, "new"])
def test_they_give_the_same_run(own):
    ours, default = observe(CASE, own), observe(CASE, LoopTrainer)
    for aspect in ("weights", "log", "events", "files"):
        assert ours.observed[aspect] == default.observed[aspect], aspect
    assert own is New or len(ours.trainer.calls) == 7


@pytest.mark.parametrize("own", OLD.values(), ids=OLD)
@pytest.mark.parametrize("task", ["causal", "classifier"])
def test_a_loss_without_the_count_gets_the_whole_window_s_gradient(own, task):
    case = sgd_case(task)
    trainer, (expected, losses) = case.train(own), plain_loop(case)
    assert error(case, trainer.model, expected) < 1e-5
    assert [entry["loss"] for entry in trainer.state.log_history[:-1]] == pytest.approx(losses, abs=1e-4)


def test_an_old_loss_that_calls_the_model_itself():
    class Own(LoopTrainer):
        def compute_loss(self, net, batch, return_outputs=False):
            outputs = net(**batch)
            return (2 * outputs.loss, outputs) if return_outputs else 2 * outputs.loss

    case = sgd_case("causal", eval_strategy="epoch")
    expected, _ = plain_loop(case, loss=lambda model, batch: 2 * model(**batch).loss)
    assert error(case, case.train(Own).model, expected) < 1e-5


def test_an_old_step_with_a_backward_pass_of_its_own():
    class Own(LoopTrainer):
        def training_step(self, model, inputs):
            loss = self.compute_loss(model.train(), self._prepare_inputs(inputs))
            self.accelerator.backward(loss)
            return loss.detach() / self.args.gradient_accumulation_steps

    case = sgd_case("plain")
    trainer, (expected, losses) = case.train(Own), plain_loop(case)
    assert error(case, trainer.model, expected) < 1e-5
    assert [entry["loss"] for entry in trainer.state.log_history[:-1]] == pytest.approx(losses, abs=1e-4)


@stock.needs("4.46", "the label count")
def test_keywords_get_what_has_no_place():
    counts = []

    class Own(LoopTrainer):
        def training_step(self, model, inputs, **kwargs):
            counts.append(kwargs["num_items_in_batch"])
            return super().training_step(model, inputs, **kwargs)

    case = sgd_case("causal", save_strategy="epoch")
    assert error(case, case.train(Own).model, plain_loop(case)[0]) < 1e-5
    assert len(counts) == 14
    assert all(torch.as_tensor(count) > 0 for count in counts)
    assert steps_saved() == [3, 6]


def test_another_library_s_class_is_left_as_it_is():
    theirs = old_overrides(Trainer)
    before = dict(vars(theirs))
    with_loop(theirs)
    assert dict(vars(theirs)) == before


def test_an_override_that_hands_everything_on_may_stand_before_an_old_one():
    class Own(old_overrides(Trainer), LoopTrainer):
        def log(self, *args, **kwargs):
            super().log(*args, **kwargs)

        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

    assert observe(CASE, Own).observed["log"] == observe(CASE, LoopTrainer).observed["log"]


def test_an_old_routine_may_take_further_arguments():
    class ByKeyword(LoopTrainer):
        def _maybe_log_save_evaluate(self, tr_loss, model, trial, epoch, ignore_keys_for_eval, **kwargs):
            super()._maybe_log_save_evaluate(tr_loss, model, trial, epoch, ignore_keys_for_eval, **kwargs)

    class ByPosition(LoopTrainer):
        def _maybe_log_save_evaluate(self, tr_loss, model, trial, epoch, ignore_keys_for_eval, *args):
            assert model is self.model
            super()._maybe_log_save_evaluate(tr_loss, model, trial, epoch, ignore_keys_for_eval)

    for own in (ByKeyword, ByPosition):
        assert observe(CASE, own).observed["log"] == observe(CASE, LoopTrainer).observed["log"]


def test_a_subclass_s_own_parameter_is_not_taken_for_the_count():
    class Own(LoopTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, temperature=1.0):
            return temperature

    assert Case().build(Own).compute_loss(None, None, False, 4.0) == 4.0
