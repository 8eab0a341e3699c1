"""`with_loop`, and trainers that would not get to our loop."""

import abc
import functools
import inspect
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from transformers import Seq2SeqTrainer, Trainer

import looptrainer
from looptrainer import LoopOptions, LoopTrainer, with_loop
from tests.harness.case import Case
from tests.harness.oracle import flat

TIMED = LoopOptions(max_seconds=60)


class Derived(with_loop(Seq2SeqTrainer)):
    pass


def test_the_same_class_each_time():
    made = with_loop(Seq2SeqTrainer)
    assert made is with_loop(Seq2SeqTrainer) is with_loop(made)
    assert made.__mro__[1:4] == (Seq2SeqTrainer, LoopTrainer, Trainer)
    assert with_loop(Trainer) is with_loop(LoopTrainer) is LoopTrainer
    assert with_loop(Seq2SeqTrainer, TIMED) is with_loop(Seq2SeqTrainer, loop_options=LoopOptions(max_seconds=60))
    assert with_loop(Seq2SeqTrainer, TIMED) is not made


def test_options_come_from_the_call_or_the_class():
    class Plain(Trainer):
        def __init__(self, model, args, data_collator, train_dataset, eval_dataset):
            super().__init__(model, args, data_collator, train_dataset, eval_dataset)

    other = LoopOptions(perplexity=True)
    assert Case().build(with_loop(Plain)).loop_options == LoopOptions()
    assert Case().build(with_loop(Plain, TIMED)).loop_options == TIMED
    assert Case(extras=lambda model: {"loop_options": other}).build(with_loop(Plain, TIMED)).loop_options == other
    assert list(inspect.signature(with_loop(Plain)).parameters)[-2:] == ["eval_dataset", "loop_options"]
    with pytest.raises(TypeError, match="must be a LoopOptions"):
        Case(extras=lambda model: {"loop_options": {}}).build(with_loop(Plain))


def test_pickled_classes_come_back_in_another_process():
    for cls in (with_loop(Seq2SeqTrainer), with_loop(Seq2SeqTrainer, TIMED), Derived):
        assert pickle.loads(pickle.dumps(cls)) is cls
    script = "import pickle, sys; cls = pickle.load(sys.stdin.buffer); print(cls.__mro__[2], cls.loop_options)"
    given = pickle.dumps(with_loop(Seq2SeqTrainer, TIMED))
    said = subprocess.run([sys.executable, "-c", script], input=given, capture_output=True, check=True).stdout
    assert b"LoopTrainer'> LoopOptions(max_seconds=60" in said


def test_a_subclass_overrides_phases_and_may_mix_in_an_abc():
    class Abstract(Trainer, abc.ABC):
        pass

    class Frozen(with_loop(Abstract), abc.ABC):
        def optimizer_step(self, run, window):
            return False

    assert torch.equal(flat(Case().train(Frozen).model), flat(Case().model()))


def test_what_is_no_trainer_class_is_refused():
    with pytest.raises(TypeError, match=r"takes a subclass of transformers\.Trainer, not a Trainer object"):
        with_loop(Case().build(Trainer))
    with pytest.raises(TypeError, match="not <class 'dict'>"):
        with_loop(dict)


def test_a_name_that_is_taken_is_reported():
    with pytest.raises(TypeError, match=r"Theirs\.prepare overrides a part of the loop"):
        with_loop(type("Theirs", (Trainer,), {"prepare": lambda self, data, more: None}))


def own_loop(trainer, announced=True):
    if announced:
        trainer.callback_handler.on_train_begin(trainer.args, trainer.state, trainer.control)
    trainer.model.layers[0].bias.data += 1
    trainer.state.global_step += 1


class Outright(Trainer):
    def train(self, *args, **kwargs):
        self.model.train()
        own_loop(self)


class InnerCopy(Trainer):
    def _inner_training_loop(self, *args, **kwargs):
        own_loop(self)


class Pinned(Trainer):
    def _inner_training_loop(self, *args, **kwargs):
        return Trainer._inner_training_loop(self, *args, **kwargs)


class Silent(Trainer):
    def train(self):
        return own_loop(self, announced=False)


@pytest.mark.parametrize(
    ("theirs", "how"),
    [
        (Outright, "it began to train without calling super"),
        (InnerCopy, "it began to train without calling super"),
        (Pinned, "it began to train without calling super"),
        (Silent, "it has trained without calling super"),  # That can only be seen afterwards.
    ],
)
def test_a_loop_of_its_own_is_reported(theirs, how):
    with pytest.warns(UserWarning, match=f"runs a loop of its own.*{how}") as caught:
        assert Case().train(with_loop(theirs)).state.global_step > 0
    assert sum("loop of its own" in str(warning.message) for warning in caught) == 1

    trainer = Case().build(type("Mine", (theirs, LoopTrainer), {"zero_gradients": lambda self, run: None}))
    with pytest.raises(RuntimeError, match=f"{how}.*would skip its own zero_gradients"):
        trainer.train()
    assert torch.equal(flat(trainer.model), flat(Case().model())) == (theirs is not Silent)


def decorated(method):
    return lambda self: method(self)


class ThroughHelper(Trainer):
    @decorated
    def train(self):
        return self._go()

    def _go(self):
        return functools.partial(super().train)()


class ByName(Trainer):
    def train(self):
        return Trainer.train(self)


class Wrapping(Trainer):
    def _inner_training_loop(self, *args, **kwargs):
        return super()._inner_training_loop(*args, **kwargs)


@pytest.mark.parametrize("theirs", [ThroughHelper, ByName, Wrapping])
def test_every_way_of_handing_on_is_accepted(theirs):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*loop of its own")
        assert Case().train(with_loop(theirs, TIMED)).state.global_step == 6
    assert "_loop_watched" not in vars(theirs.train)


def test_train_may_be_called_by_the_class_s_full_name():
    class Own(looptrainer.LoopTrainer):
        def train(self, *args, **kwargs):
            return looptrainer.LoopTrainer.train(self, *args, **kwargs)

        def zero_gradients(self, run):
            super().zero_gradients(run)

    assert Case().train(Own).state.global_step == 6
