"""Evaluating changes nothing, and a wrapper around the model changes no result."""

import contextlib
import random

import pytest
import torch

from looptrainer import LoopTrainer
from tests.harness import losses, stock
from tests.harness.case import Case
from tests.harness.evaluation import as_one_batch, on_all, text_batch, wide_llama
from tests.harness.oracle import flat
from tests.harness.tasks import TASKS, collate

ROWS = losses.rows(7)


def tensors(model):
    return {name: each.clone() for name, each in (*model.named_parameters(), *model.named_buffers())}


@stock.LLAMA_IN_BF16
@pytest.mark.parametrize(
    "option", ["bf16_full_eval", pytest.param("fp16_full_eval", marks=stock.needs("4.46", "fp16"))]
)
@pytest.mark.parametrize("fails", [False, True])
def test_half_precision_leaves_the_weights_and_buffers(option, fails):
    def act(trainer):
        before, seen = tensors(trainer.model), []

        def note(module, args, output):
            seen.append(output.dtype)
            assert not fails

        trainer.model.lm_head.register_forward_hook(note)
        with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
            trainer.predict(ROWS)
        return before, tensors(trainer.model), set(seen)

    ((before, after, seen),) = on_all(1, act, **{option: True})
    assert seen == {torch.bfloat16 if option == "bf16_full_eval" else torch.float16}
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_training_is_the_same_with_and_without_evaluations():
    case = Case("causal")
    evaluated = case.but(eval_strategy="steps", eval_steps=1).train(LoopTrainer)
    assert sum("eval_loss" in entry for entry in evaluated.state.log_history) == 6
    assert torch.equal(flat(evaluated.model), flat(case.train(LoopTrainer).model))


def test_a_collator_that_draws_gives_the_same_figure_each_time():
    def masking(rows):
        batch = text_batch(rows)
        hidden = torch.rand(batch["labels"].shape) < random.random() / 2
        return {**batch, "labels": batch["labels"].masked_fill(hidden, -100)}

    def act(trainer):
        first = trainer.evaluate(ROWS)["eval_loss"]
        torch.rand(3), random.random()
        states = torch.get_rng_state().tolist(), random.getstate()
        second = trainer.evaluate(ROWS)["eval_loss"]
        return first, second, states == (torch.get_rng_state().tolist(), random.getstate())

    ((first, second, is_unchanged),) = on_all(1, act, data_collator=masking)
    assert (second, is_unchanged) == (first, True)


class Passing(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args, **kwargs):
        return self.model(*args, **kwargs)


class WithTeacher(Passing):
    def __init__(self, model):
        torch.nn.Module.__init__(self)
        self.teacher, self.model = wide_llama().requires_grad_(False), model


def compiled(model):
    return torch.compile(model, backend="eager")


def with_adapter(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))


COMPILES = stock.needs("4.43", "a torch whose compiler works with current numpy and setuptools")
WRAPPERS = [
    Passing,
    WithTeacher,
    with_adapter,
    torch.nn.DataParallel,
    pytest.param(compiled, marks=COMPILES),
    pytest.param(lambda model: compiled(with_adapter(model)), marks=COMPILES, id="compiled adapter"),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapped_model_keeps_its_columns_labels_and_loss(wrap):
    rows = [{key: row[key] for key in ("input_ids", "labels", "w")} for row in ROWS[:4]]

    def without_extras(rows):
        assert "w" not in rows[0]
        return collate(rows)

    def act(trainer):
        output = trainer.predict(rows)
        return (
            output.metrics["test_loss"],
            len(output.predictions),
            len(output.label_ids),
            trainer.train().training_loss,
        )

    options = {"remove_unused_columns": True, "per_device_train_batch_size": 2, "max_steps": 1}
    (found,) = on_all(1, act, lambda: wrap(wide_llama()), data_collator=without_extras, train_dataset=rows, **options)
    loss = as_one_batch(wide_llama(), text_batch(ROWS[:4])).loss.item()
    assert found == pytest.approx((loss, 4, 4, loss), rel=1e-4)


@pytest.mark.parametrize("wrap", [Passing, pytest.param(compiled, marks=COMPILES)])
def test_a_wrapped_model_that_takes_no_label_count(wrap):
    case = Case("plain", {"remove_unused_columns": True, "eval_strategy": "epoch"}, dropout=0.0)
    plain, wrapped = case.train(LoopTrainer), case.but(wrap=wrap).train(LoopTrainer)
    torch.testing.assert_close(flat(wrapped.model), flat(plain.model))
    rows = TASKS["plain"].rows(5, seed=2)
    assert wrapped.state.log_history[-2]["eval_loss"] == pytest.approx(as_one_batch(plain.model, collate(rows))["loss"])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_that_only_looks_like_a_wrapper():
    class WithoutLabels(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.scripted = wide_llama(), torch.jit.script(torch.nn.Identity())

        def forward(self, input_ids, return_loss=True, **kwargs):
            return {"loss": self.model(input_ids).logits[:, 0].mean()}

    rows = [{"input_ids": row["input_ids"]} for row in ROWS]
    (found,) = on_all(1, lambda trainer: trainer.evaluate(rows), WithoutLabels, data_collator=collate)
    assert found["eval_loss"] == pytest.approx(as_one_batch(WithoutLabels(), collate(rows))["loss"].item(), rel=1e-4)
