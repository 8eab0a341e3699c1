"""The differential harness notices a loop that is broken on purpose."""

import itertools

import pytest
import torch

from looptrainer import LoopTrainer, Window, compat
from looptrainer._compat import data
from tests.harness.case import Case
from tests.harness.differential import compare

CASE = Case(options={"eval_strategy": "epoch", "save_strategy": "epoch", "disable_tqdm": False})


class NeverZeroes(LoopTrainer):
    def zero_gradients(self, run):
        pass


class NeverClips(LoopTrainer):
    def clip_gradients(self, run):
        return None


class DropsLastWindow(LoopTrainer):
    def windows(self, run):
        return itertools.islice(super().windows(run), run.plan.updates_per_epoch - 1)


class ReversesWindows(LoopTrainer):
    def windows(self, run):
        return (Window(window.batches[::-1]) for window in super().windows(run))


class DrawsANumber(LoopTrainer):
    def finalize(self, run):
        torch.rand(())
        return super().finalize(run)


class OffByOneBit(LoopTrainer):
    def finalize(self, run):
        weight = next(self.model.parameters()).data
        weight[0, 0] = torch.nextafter(weight[0, 0], torch.tensor(9.0))
        return super().finalize(run)


class LogsAnotherLoss(LoopTrainer):
    def compute_gradients(self, run, window):
        return super().compute_gradients(run, window) * 1.001


class MisreportsTheTotal(LoopTrainer):
    def finalize(self, run):
        return super().finalize(run)._replace(global_step=0)


class SavesAnotherSchedule(LoopTrainer):
    def finalize(self, run):
        torch.save({}, f"out/checkpoint-{self.state.global_step}/scheduler.pt")
        return super().finalize(run)


class AdvancesTheBar(LoopTrainer):
    def finalize(self, run):
        next(filter(None, (getattr(each, "training_bar", None) for each in self.callback_handler.callbacks))).update()
        return super().finalize(run)


@pytest.mark.parametrize(
    ("broken", "aspect"),
    [
        (NeverZeroes, "weights"),
        (NeverClips, "weights"),
        (DropsLastWindow, "weights"),
        (ReversesWindows, "weights"),
        (OffByOneBit, "weights"),
        (DrawsANumber, "generator"),
        (LogsAnotherLoss, "log"),
        (MisreportsTheTotal, "output"),
        (SavesAnotherSchedule, "files"),
        (AdvancesTheBar, "progress bar"),
    ],
)
def test_a_broken_phase_is_noticed(broken, aspect):
    with pytest.raises(AssertionError, match=rf"(?m)^(AssertionError: )? *{aspect}[\[:]"):
        compare(CASE, broken)


@pytest.mark.parametrize(
    ("module", "name", "breakage", "aspect"),
    [
        (compat, "fire", lambda real: lambda trainer, event: "substep" in event or real(trainer, event), "events"),
        (compat, "steps_on_metric", lambda real: lambda scheduler: True, "weights"),
        (data, "set_epoch", lambda real: lambda dataloader, epoch: real(dataloader, 0), "weights"),
    ],
)
def test_a_broken_loop_is_noticed(monkeypatch, module, name, breakage, aspect):
    monkeypatch.setattr(module, name, breakage(getattr(module, name)))
    with pytest.raises(AssertionError, match=rf"(?m)^ *{aspect}[\[:]"):
        compare(CASE)
