"""DDP over gloo."""

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from looptrainer import LoopTrainer
from tests.compat_matrix.step.test_gradients import smoothed
from tests.harness import stock
from tests.harness.case import Case
from tests.harness.differential import compare
from tests.harness.oracle import ACROSS, error, flat, plain_loop, sgd_case
from tests.harness.ranks import on_two_ranks


@pytest.mark.skipif(stock.between("4.46.2", "4.46.3"), reason="this release's processes drift apart")
@pytest.mark.parametrize("task", ["plain", "causal"])
def test_same_as_stock(task):
    if task == "causal" and not stock.since("4.48"):
        pytest.skip("this release can't count the labels of all processes, or fails to at the end of an epoch")

    def work(rank):
        case = Case(task, {"per_device_train_batch_size": 2, "eval_strategy": "epoch", **ACROSS}, rows=24)
        # Stock's evaluation is right for one round of batches that have as many labels.
        rows = case.data()[:2] * 2
        case = case.but(per_device_eval_batch_size=2, extras=lambda _: {"eval_dataset": rows})
        trainer = compare(case).trainer
        return trainer.model_wrapped.process_group.size(), type(trainer.model_wrapped).__name__

    assert on_two_ranks(work) == [(2, "DistributedDataParallel")] * 2


@pytest.mark.parametrize("kind", ["plain", "classifier", "causal", "smoothed"])
def test_equals_one_process_with_all_the_batches(kind):
    task, oracle = ("causal", {"loss": smoothed}) if kind == "smoothed" else (kind, {})
    case = sgd_case(task, rows=28, per_device_train_batch_size=2, label_smoothing_factor=0.1 * bool(oracle), **ACROSS)

    class CountingExchanges(LoopTrainer):
        exchanges = 0

        def prepare(self, run):
            def hook(state, bucket):
                self.exchanges += 1
                return allreduce_hook(state, bucket)

            super().prepare(run)
            run.model.register_comm_hook(None, hook)

    def work(rank):
        trainer = case.train(CountingExchanges)
        return flat(trainer.model), trainer.exchanges

    (first, exchanges), (second, _) = on_two_ranks(work)
    assert torch.equal(first, second)
    assert exchanges == 6  # once per window
    assert error(case, first, plain_loop(case, ranks=2, **oracle)[0]) < 1e-5
