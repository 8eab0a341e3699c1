"""What breaks a copied loop when the release changes. Each test runs with the feature and without it."""

import gc
import importlib
import shutil
import weakref

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.callbacks import Crash, CrashAt
from tests.harness.case import Case
from tests.harness.differential import compare, observe
from tests.harness.oracle import error, flat, in_order, plain_loop, sgd_case
from tests.harness.stock import needs
from tests.harness.tasks import collate


def test_state_may_have_no_token_count():
    counts = "include_num_input_tokens_seen" in stock.OPTIONS
    state = compare(Case("causal", {"include_num_input_tokens_seen": True} if counts else {})).trainer.state
    assert hasattr(state, "num_input_tokens_seen") == counts == stock.since("4.36")


def test_there_may_be_no_label_count():
    counts = []

    class Counting(LoopTrainer):
        def run_step(self, run, window):
            counts.append(window.num_items)
            super().run_step(run, window)

    case = sgd_case("causal")
    trainer = case.train(Counting)
    assert hasattr(trainer, "model_accepts_loss_kwargs") == (counts[0] is not None) == stock.since("4.46")
    assert error(case, trainer.model, plain_loop(case)[0]) < 1e-5


def test_torch_may_have_no_register_fsdp_forward_method(monkeypatch):
    """Registering is part of stock's set-up, so the loop has no guard for it."""
    monkeypatch.delattr(
        importlib.import_module("torch.distributed.fsdp"), "register_fsdp_forward_method", raising=False
    )
    assert hasattr(compare(Case("causal")).trainer.model, "generate")


def test_accelerate_may_have_no_sequence_parallelism():
    """Adapting the dataloader is part of stock's set-up too; the loop reads whichever one came out of it."""
    trainer = compare(Case("causal")).trainer
    if not stock.since("4.55"):
        assert not hasattr(trainer.accelerator, "parallelism_config")
    if not stock.since("4.57"):
        assert not hasattr(type(trainer.accelerator), "deepspeed_ulysses_dl_adapter")
    assert trainer.state.epoch == 2


def unscheduled(base):
    class Unscheduled(in_order(base)):
        def create_scheduler(self, num_training_steps, optimizer=None):
            return None

    return Unscheduled


def test_no_scheduler_means_a_constant_rate():
    case = sgd_case("plain", subclass=unscheduled, lr_scheduler_type="linear", save_strategy="epoch")
    whole = case.train(LoopTrainer)
    assert error(case, whole.model, plain_loop(case)[0]) < 1e-5
    assert {entry["learning_rate"] for entry in whole.state.log_history[:-1]} == {0.1}
    resumed = case.but(seed=9, drive=lambda trainer: trainer.train("out/checkpoint-3")).train(LoopTrainer)
    assert torch.equal(flat(resumed.model), flat(whole.model))


def test_no_scheduler_leaves_the_rate_to_callbacks():
    class Freeze(TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **kwargs):
            for group in optimizer.param_groups:
                group["lr"] = 0.0

    case = sgd_case("plain", subclass=unscheduled, extras=lambda model: {"callbacks": [Freeze()]})
    assert torch.equal(flat(case.train(LoopTrainer).model), flat(case.model()))


def test_there_may_be_no_greedy_scheduler():
    assert hasattr(transformers.optimization, "GreedyLR") == stock.since("5.4")
    trainer = compare(Case()).trainer
    assert trainer.lr_scheduler.last_epoch == trainer.state.global_step


def test_there_may_be_no_eval_on_start():
    exists = "eval_on_start" in stock.OPTIONS
    events = compare(Case(options={"eval_on_start": True} if exists else {})).events
    assert ("on_evaluate" in events) == exists == stock.since("4.42")


def test_there_may_be_no_finish_current_push(monkeypatch):
    """No supported release lacks it, so it is taken away."""
    monkeypatch.delattr(Trainer, "_finish_current_push")
    assert observe(Case(), LoopTrainer).events[-1] == "on_train_end"


@pytest.mark.parametrize("fails", [False, True])
def test_neftune_is_switched_off_or_absent(fails):
    exists = "neftune_noise_alpha" in stock.OPTIONS
    assert exists == stock.since("4.35")
    trainer = Case("causal", {"neftune_noise_alpha": 5.0} if exists else {}).build(LoopTrainer)
    if fails:
        trainer.add_callback(CrashAt(1))
        with pytest.raises(Crash):
            trainer.train()
        assert not trainer.is_in_train
        trainer.remove_callback(CrashAt)
    trainer.train()
    embedding, ids = trainer.model.train().get_input_embeddings(), torch.tensor([[1, 2, 3]])
    assert torch.equal(embedding(ids), embedding.weight[ids])


@needs("4.35", "NEFTune")
def test_neftune_outlasts_a_retry_with_smaller_batches():
    hooks = []

    def limit_memory(model):
        def check(module, args):
            hooks.append(len(module._forward_hooks))
            if len(args[0]) > 3:
                raise RuntimeError("CUDA out of memory. (simulated)")

        model.get_input_embeddings().register_forward_pre_hook(check)
        return model

    options = {"neftune_noise_alpha": 5.0, "auto_find_batch_size": True, "max_steps": 1}
    Case("causal", options, wrap=limit_memory).train(LoopTrainer)
    assert len(hooks) > 1
    assert set(hooks) == {1}


def test_the_loop_may_be_called_without_arguments():
    case = sgd_case("plain", drive=lambda trainer: trainer._inner_training_loop(args=None))
    assert error(case, case.train(LoopTrainer).model, plain_loop(case)[0]) < 1e-5


def test_the_best_checkpoint_may_be_gone_at_the_end(tmp_path):
    class Vandal(LoopTrainer):
        def finalize(self, run):
            shutil.rmtree(self.state.best_model_checkpoint)
            self.last_weights = flat(self.model)
            return super().finalize(run)

    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1}
    options |= {"load_best_model_at_end": True, "greater_is_better": True}  # so the first is the best
    trainer = Case(options=options, extras=lambda m: {"eval_dataset": Case().data()}).train(Vandal)
    assert [path.name for path in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-6"]
    assert torch.equal(flat(trainer.model), trainer.last_weights)


def test_a_release_that_fires_no_on_train_begin_is_stopped_in_time(monkeypatch):
    def silent_loop(self, **arguments):
        self.callback_handler.on_step_begin(self.args, self.state, self.control)
        pytest.fail("went on to train")

    monkeypatch.setattr(Trainer, "_inner_training_loop", silent_loop)
    with pytest.raises(RuntimeError, match="without firing on_train_begin"):
        Case().train(LoopTrainer)


@needs("5.3", "stock's private phases")
@pytest.mark.parametrize("name", ["_run_epoch", "_finalize_training"])
def test_an_override_of_stock_loop_is_never_skipped(name):
    calls = []

    def override(self, *args, **kwargs):
        calls.append(name)
        return getattr(Trainer, name)(self, *args, **kwargs)

    subclass = type("Theirs", (LoopTrainer,), {name: override})
    with pytest.warns(UserWarning, match=f"Trainer's own loop, because it overrides {name}"):
        compare(Case(), subclass)
    assert calls
    with pytest.raises(RuntimeError, match="would skip its own zero_gradients"):
        Case().train(type("Both", (subclass,), {"zero_gradients": lambda self, run: None}))


def test_a_back_end_that_needs_stock_loop_is_refused_with_phases():
    trainer = Case().build(type("Mine", (LoopTrainer,), {"zero_gradients": lambda self, run: None}))
    trainer.use_apex = True
    with pytest.raises(RuntimeError, match="Apex needs code in Trainer's loop"):
        trainer.train()


def test_nothing_is_left_on_the_trainer_or_patched_on_stock():
    before = dict(vars(Trainer))
    trainer = Case("causal", {"eval_strategy": "epoch", "label_smoothing_factor": 0.1}).train(LoopTrainer)
    assert dict(vars(Trainer)) == before
    for owner in (trainer, trainer.callback_handler):
        assert not [name for name in vars(owner) if callable(getattr(type(owner), name, None))]


def test_a_window_is_loaded_before_it_runs():
    order = []

    def note_passes(model):
        model.register_forward_pre_hook(lambda module, args: order.append("run"))
        return model

    def extras(model):
        return {"data_collator": lambda rows: order.append("load") or collate(rows)}

    Case(options={"max_steps": 1}, wrap=note_passes, extras=extras).train(LoopTrainer)
    assert order == ["load"] * 4 + ["run"] * 3  # accelerate reads one batch ahead


def test_callbacks_get_the_optimizer_and_the_data():
    given = {}

    class Looking(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            given.update(kwargs)

    trainer = Case(extras=lambda model: {"callbacks": [Looking()]}).train(LoopTrainer)
    assert (given["optimizer"], given["lr_scheduler"]) == (trainer.optimizer, trainer.lr_scheduler)
    assert len(given["train_dataloader"]) == 7


def test_a_dropped_trainer_is_freed_as_soon_as_stock_s():
    def freed_at_once(base):
        gc.disable()
        try:
            return weakref.ref(Case(options={"eval_strategy": "epoch"}).train(base))() is None
        finally:
            gc.enable()

    assert freed_at_once(LoopTrainer) >= freed_at_once(Trainer)
