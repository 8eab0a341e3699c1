"""DDP, FSDP and DeepSpeed on two real processes."""

import math
import os
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.fsdp
from accelerate import ParallelismConfig
from sam import Sam
from transformers import Trainer, TrainerCallback

from looptrainer import LoopTrainer
from tests.compat_matrix.unpad.test_any_loss import LaterReadsPadding
from tests.harness import ranks
from tests.harness.architectures import messages, path_of, with_system_prompt
from tests.harness.callbacks import at, calling
from tests.harness.case import PLAIN_SGD, looping
from tests.harness.differential import keep_generators
from tests.harness.modes import MODES, ModeCase, assert_really, whole_weights
from tests.harness.oracle import ACROSS, error, flat, in_order, plain_loop
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import given, history, scored, steps_saved
from tests.harness.tasks import TASKS, collate, with_lora

ZERO = [mode for mode in MODES if mode.startswith("ZeRO")]
SHARDED = [mode for mode in MODES if mode != "DDP"]
SAVING = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}


@pytest.fixture(autouse=True)
def _deepspeed_is_built(request):
    """Once, and before any process waits for another."""
    if "zero" in request.node.name.lower():
        if sys.platform != "linux":
            pytest.skip("DeepSpeed is installed on Linux only")
        from deepspeed.comm.torch import build_shm_op

        build_shm_op()


def outcome(case, base, checkpoint=None):
    """The weights and the log."""

    def drive(trainer):
        if base is Trainer:
            keep_generators(trainer)
        trainer.train(checkpoint)
        assert_really(case.mode, trainer)
        found.extend([whole_weights(trainer), history(trainer)])

    found = []
    case.but(drive=drive).train(base)
    return found


def assert_same(first, second):
    assert torch.equal(first[0], second[0])
    assert first[1] == second[1]


@pytest.mark.parametrize("mode", MODES)
def test_equals_stock(mode):
    case = ModeCase(mode=mode).but(eval_strategy="epoch")
    on_two_ranks(lambda rank: assert_same(outcome(case, LoopTrainer), outcome(case, Trainer)))


@pytest.mark.parametrize("task", ["causal", "classifier"])  # which stock adds up undivided
@pytest.mark.parametrize("mode", ["DDP", "FSDP 2, full", *ZERO])
def test_equals_a_plain_loop(mode, task):
    case = ModeCase(task, PLAIN_SGD | ACROSS, rows=56, dropout=0.0, subclass=in_order, mode=mode)
    if mode.startswith("FSDP") and task == "classifier":
        case = case.but(fsdp_config={**MODES[mode]()["fsdp_config"], "transformer_layer_cls_to_wrap": ["BertLayer"]})
    for weights in on_two_ranks(lambda rank: outcome(case, LoopTrainer)[0]):
        assert error(case, weights, plain_loop(case, ranks=2)[0]) < 1e-4


class Exchanges(TrainerCallback):
    """Counts the exchanges of gradients in each update."""

    def __init__(self):
        self.counts, self.step = Counter(), 0

    def on_step_begin(self, args, state, control, **kwargs):
        self.step = state.global_step

    def counting(self, function):
        def counted(*args, **kwargs):
            self.counts[self.step] += 1
            return function(*args, **kwargs)

        return counted


@pytest.mark.parametrize("mode", MODES)
def test_gradients_are_exchanged_as_often_as_on_stock(mode):
    def count(base):
        exchanges = Exchanges()

        def watch():
            model = trainers[-1].model_wrapped
            if mode == "DDP":
                hook = exchanges.counting(torch.distributed.algorithms.ddp_comm_hooks.default_hooks.allreduce_hook)
                model.register_comm_hook(None, lambda state, bucket: hook(state, bucket))
            elif mode in ZERO:
                name = "partition_grads" if mode == "ZeRO 3" else "average_tensor"
                setattr(model.optimizer, name, exchanges.counting(getattr(model.optimizer, name)))

        trainers, scatter = [], exchanges.counting(torch.distributed.reduce_scatter_single)
        case = given(ModeCase(mode=mode), callbacks=lambda: [exchanges, calling("on_train_begin", 0, watch)])
        with mock.patch.object(torch.distributed, "reduce_scatter_single", scatter):
            case.but(drive=lambda trainer: (trainers.append(trainer), trainer.train())).train(base)
        return [exchanges.counts[step] for step in range(6)]

    for ours, stock in on_two_ranks(lambda rank: (count(LoopTrainer), count(Trainer))):
        assert ours == stock
        assert ours[5] > 0
        # From ZeRO 2 on a process keeps no whole gradient to add to, so every micro-batch is exchanged.
        assert ours[4] == ours[5] * (3 if mode in ZERO[1:] else 1)


def killed(case, moment):
    """Kill the second process at `moment` of step 4; the first then fails, or is ended as a launcher would end it."""
    meeting = tempfile.mkdtemp(dir=Path.cwd())

    class Dying(LoopTrainer):
        def _save_rng_state(self, output_dir):
            if (moment, self.state.global_step, self.args.process_index) == ("in a save", 5, 1):
                signal.raise_signal(signal.SIGKILL)
            super()._save_rng_state(output_dir)

    def work(rank):
        ranks.join(rank, meeting)
        kill = [calling("on_substep_end", 4, lambda: signal.raise_signal(signal.SIGKILL))]
        given(case, callbacks=lambda: kill * (rank == 1 and moment == "in a step")).train(Dying)

    first, second = ranks.started(work)
    assert ranks.exit_codes([second]) == [-signal.SIGKILL]
    assert ranks.exit_codes([first], 1) != [0]


@pytest.mark.parametrize("moment", ["in a step", "in a save"])
@pytest.mark.parametrize("mode", MODES)
def test_kill_one_process_and_resume(mode, moment):
    case = ModeCase(mode=mode).but(**SAVING)
    killed(case, moment)
    assert steps_saved() == [4]
    assert Path("out/checkpoint-4/optimizer_0").is_dir() == (mode in ("FSDP 1", "FSDP 2, sharded"))

    def work(rank):
        assert_same(outcome(case.but(seed=9), LoopTrainer, True), outcome(case.but(output_dir="whole"), Trainer))

    on_two_ranks(work)
    assert os.listdir("out") == ["checkpoint-6"]


@pytest.mark.parametrize(
    ("mode", "background"), [("DDP", False), ("DDP", True), ("FSDP 2, sharded", False), ("ZeRO 2", False)]
)
def test_two_nodes(mode, background):
    shared = mode != "DDP"  # which has a folder on each node

    def work(rank):
        base, node = looping(background_save=background), "shared" if shared else rank
        case = ModeCase(mode=mode).but(**SAVING, save_on_each_node=not shared, output_dir=f"node-{node}")
        whole = outcome(case.but(output_dir=f"whole-{node}"), base)
        outcome(given(case, callbacks=lambda: [at("on_step_end", 4, should_training_stop=True)]), base)
        assert_same(outcome(case.but(seed=9), base, True), whole)
        return os.listdir(f"node-{node}")

    assert on_two_ranks(work, nodes=2) == [["checkpoint-6"]] * 2


def test_shards_in_separate_folders_get_a_warning(caplog):
    def work(rank):
        ModeCase(mode="FSDP 2, full").but(save_on_each_node=True, output_dir=f"node-{rank}").train(LoopTrainer)
        return caplog.text

    assert "no node's own folder holds a whole checkpoint" in on_two_ranks(work, nodes=2)[0]


@pytest.mark.parametrize("mode", ["FSDP 2, full", "FSDP 2, sharded", "ZeRO 2", "ZeRO 3"])
def test_the_best_model_is_loaded(mode):
    def work(rank):
        case = scored(ModeCase(mode=mode), [9, 1, 8, 7, 6, 5]).but(**SAVING, lr_scheduler_type="constant")
        assert torch.equal(
            outcome(case, LoopTrainer)[0],
            outcome(case.but(max_steps=2, load_best_model_at_end=False, save_strategy="no"), Trainer)[0],
        )

    on_two_ranks(work)


@pytest.mark.parametrize("mode", ["DDP", "FSDP 2, full", "FSDP 1", "ZeRO 2", "ZeRO 3"])
def test_an_evaluation_counts_each_row_once(mode):
    class ByLength(LoopTrainer):
        def loss_and_metrics(self, model, inputs):
            return model(**inputs).logits[:, 0].square().sum() / len(inputs["labels"]), {}

    case = ModeCase(mode=mode).but(max_steps=1, learning_rate=0.0, per_device_eval_batch_size=4)
    rows = case.data()[:11]

    def work(rank):
        def drive(trainer):
            trainer.train()
            found.extend([trainer.evaluate(rows)["eval_loss"], trainer.predict(rows).predictions[:, 0]])

        found = []
        case.but(drive=drive).train(ByLength)
        return found

    logits = case.model().eval()(**collate(rows)).logits[:, 0].detach()
    for loss, predictions in on_two_ranks(work):
        assert loss == pytest.approx(logits.square().sum().item() / 11, rel=1e-5)
        torch.testing.assert_close(torch.tensor(predictions), logits)


@pytest.mark.parametrize("mode", ["FSDP 2, sharded", "ZeRO 2", "ZeRO 3"])
def test_scoring_trainer_s_best_checkpoint_again_leaves_the_run_as_it_was(mode):
    case = scored(ModeCase(mode=mode, dropout=0.0), [1, 9, 8, 7]).but(
        save_strategy="steps", save_total_limit=None, lr_scheduler_type="constant"
    )

    def work(rank):
        outcome(case.but(max_steps=3), Trainer)
        going_on = case.but(max_steps=4, load_best_model_at_end=False, output_dir="later")
        unscored = going_on.but(metric_for_best_model=None, greater_is_better=None)
        assert torch.equal(
            *(
                outcome(each, LoopTrainer, "out/checkpoint-3")[0]
                for each in (going_on, unscored.but(output_dir="other"))
            )
        )

    on_two_ranks(work)


@pytest.mark.parametrize(("mode", "bf16"), [*((mode, False) for mode in SHARDED), ("ZeRO 2", True)])
def test_a_nan_on_one_process_is_skipped_by_both(mode, bf16):
    class Spoiling(LoopTrainer):
        def compute_loss(self, *args, **kwargs):
            spoilt = (self.state.global_step, self.args.process_index) == (1, 1)
            return super().compute_loss(*args, **kwargs) * (math.nan if spoilt else 1)

    class Dropping(LoopTrainer):
        def windows(self, run):
            return (window for window in super().windows(run) if (run.epoch, run.position) != (0, 6))

    def work(rank):
        case = ModeCase(mode=mode, dropout=0.0).but(lr_scheduler_type="constant", bf16=bf16)
        weights, log = outcome(case, Spoiling)
        assert log[-1]["skipped_updates"] == 1
        assert torch.equal(weights, outcome(case, Dropping)[0])

    on_two_ranks(work)


@pytest.mark.parametrize("mode", ["DDP", "FSDP 1", "FSDP 2, full"])
def test_processes_replay_a_window_in_step_though_one_has_a_micro_batch_without_labels(mode):
    class Spoiling(LoopTrainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return loss * (math.nan if (self.state.global_step, self.args.process_index) == (0, 1) else 1)

    def work(rank):
        case = ModeCase(mode=mode, subclass=in_order)
        rows = case.data()
        for row in rows[:4]:
            row["labels"] = [-100] * len(row["labels"])
        with mock.patch("looptrainer._diagnosis.bad_step.logger") as logger:
            outcome(given(case, train_dataset=lambda: rows), Spoiling)
        return [call.args[0] for call in logger.warning.call_args_list]

    (message,), _ = on_two_ranks(work)
    assert "micro-batch 1 of 3 on process 1" in message


@pytest.mark.parametrize("mode", ["DDP", "FSDP 2, full", "ZeRO 1", "ZeRO 3"])
def test_extra_losses_and_metrics(mode):
    class Quiet(LoopTrainer):
        def extra_losses(self, inputs, outputs):
            return {"loudness": 10 * outputs.logits.square().mean()}

    def loss(model, batch):
        outputs = model(**batch)
        return outputs.loss + 10 * outputs.logits.square().mean()

    # Rows of one length, so that micro-batches weigh the same by labels and by logits.
    rows = [
        {"input_ids": ids, "labels": ids}
        for ids in torch.randint(1, 32, (28, 6), generator=torch.Generator().manual_seed(0)).tolist()
    ]
    case = type("Even", (ModeCase,), {"data": lambda self: rows})(
        "causal", PLAIN_SGD, dropout=0.0, subclass=in_order, mode=mode
    ).but(per_device_train_batch_size=2)
    for weights, log in on_two_ranks(lambda rank: outcome(case, Quiet)):
        assert error(case, weights, plain_loop(case, loss=loss, ranks=2)[0]) < 1e-4
        assert log[0]["loudness"] > 0


def test_sam_under_fsdp_equals_sam_under_ddp():
    def work(rank):
        cases = (ModeCase(options=PLAIN_SGD, mode=mode) for mode in ("DDP", "FSDP 2, full"))
        return [outcome(case, Sam)[0] for case in cases]

    for plain, sharded in on_two_ranks(work):
        torch.testing.assert_close(sharded, plain, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("mode", ZERO[1:2])
def test_deepspeed_refuses_overrides_of_the_step_and_finishes_a_window(mode):
    def work(rank):
        with pytest.raises(ValueError, match="overrides compute_gradients, which can't work with DeepSpeed"):
            ModeCase(mode=mode).train(Sam)
        early, late = (
            given(ModeCase(mode=mode), callbacks=lambda moment=moment: [at(*moment, should_epoch_stop=True)])
            for moment in (("on_substep_end", 1), ("on_step_end", 2))
        )
        assert_same(outcome(early, LoopTrainer), outcome(late, LoopTrainer))

    on_two_ranks(work)


def test_a_nan_that_deepspeed_applies_without_zero_is_never_saved():
    class Spoiling(LoopTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (math.nan if self.state.global_step == 1 else 1)

    def work(rank):
        config = {**MODES["ZeRO 1"]()["deepspeed"], "zero_optimization": {"stage": 0}}
        with pytest.raises(RuntimeError, match="at step 2, and DeepSpeed has applied it"):
            ModeCase(mode="ZeRO 1").but(**SAVING, deepspeed=config).train(Spoiling)

    on_two_ranks(work)
    assert steps_saved() == [1]


@pytest.mark.parametrize("kind", ["cp_size", "sp_size"])
def test_what_needs_whole_rows_is_refused_when_processes_share_them(kind):
    def drive(trainer):
        trainer.accelerator.state.parallelism_config = ParallelismConfig(**{kind: 2})  # which only says so
        trainer.train()

    with pytest.raises(ValueError, match="compute_gradients, which can't work with context or sequence"):
        ModeCase(drive=drive).train(Sam)


class MovesTheBase(TrainerCallback):
    """Changes this process's part of the frozen embeddings, once."""

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 1:
            weight = model.get_input_embeddings().weight
            own = weight.ds_tensor if hasattr(weight, "ds_tensor") else weight.data
            (own.to_local() if hasattr(own, "to_local") else own).mul_(1.5)


@pytest.mark.parametrize("mode", ["FSDP 2, full", "ZeRO 1", "ZeRO 3"])
def test_frozen_weights_that_have_moved_under_an_adapter_are_resumed(mode):
    case = ModeCase(mode=mode, wrap=with_lora, dropout=0.0).but(**SAVING | {"save_total_limit": None}, max_steps=3)
    moving = given(case, callbacks=lambda: [MovesTheBase()])

    def losses(case, checkpoint=None):
        trainer = case.but(drive=lambda trainer: trainer.train(checkpoint)).train(LoopTrainer)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    def work(rank):
        still, whole = losses(case.but(output_dir="still")), losses(moving)
        assert losses(moving.but(output_dir="again"), "out/checkpoint-2") == whole != still

    on_two_ranks(work)


@pytest.mark.parametrize("base", [LoopTrainer, LaterReadsPadding])
@pytest.mark.parametrize("mode", ["FSDP 2, full", "FSDP 1"])
def test_unpad_under_fsdp(mode, base):
    """The second process has no padding in its first micro-batch, and must still make the first one's trials."""
    rows = with_system_prompt(TASKS["causal"].rows(56), length=10)
    rows[4:8] = [{key: values[-4:] for key, values in row.items()} for row in rows[4:8]]
    rows = [{**row, "input_ids": [1 + token % 31 for token in row["input_ids"]]} for row in rows]
    case = ModeCase("causal", PLAIN_SGD | ACROSS, dropout=0.0, subclass=in_order, mode=mode)
    case = given(case.but(eval_strategy="epoch", num_train_epochs=1), train_dataset=lambda: rows)

    def work(rank):
        with messages() as said:
            (expected, log), (got, own_log) = outcome(case, base), outcome(case, looping(base, unpad=True))
        assert (got - expected).norm() < 1e-4 * (expected - flat(case.model())).norm()
        assert own_log[-2]["eval_loss"] == pytest.approx(log[-2]["eval_loss"], rel=1e-5)
        return said

    said = on_two_ranks(work)[0]
    assert (path_of(said[:1]), path_of(said)) == ("flat", "flat" if base is LoopTrainer else "plain")
