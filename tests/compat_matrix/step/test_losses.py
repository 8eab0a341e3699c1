"""`extra_losses`, `loss_and_metrics` and `backward` take plain means."""

import pytest
import torch

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.case import Case
from tests.harness.differential import observe
from tests.harness.oracle import ACROSS, error, flat, in_order, model_loss, plain_loop, sgd_case
from tests.harness.ranks import on_ranks
from tests.harness.tasks import TASKS, collate


def size_penalty(inputs, logits):
    """A mean over what the model's own loss is a mean over."""
    if inputs["labels"].ndim == 2:
        logits = logits[:, :-1][inputs["labels"][:, 1:] != -100]
    return 5 * logits.square().mean()


def penalised(model, batch):
    outputs = model(**batch)
    return outputs["loss"] + size_penalty(batch, outputs["logits"])


class Extra(LoopTrainer):
    def extra_losses(self, inputs, outputs):
        return {"penalty": size_penalty(inputs, outputs["logits"])}


class Whole(LoopTrainer):
    def loss_and_metrics(self, model, inputs):
        return penalised(model, inputs), {}


class Both(Extra):
    def loss_and_metrics(self, model, inputs):
        return super().loss_and_metrics(model, inputs)


class InTwoParts(LoopTrainer):
    def loss_and_metrics(self, model, inputs):
        outputs = model(**inputs)
        penalty = size_penalty(inputs, outputs["logits"])
        self.backward(outputs["loss"], retain_graph=True)
        self.backward(penalty)  # DDP alone would not average this one
        return (outputs["loss"] + penalty).detach(), {}


class InComputeLoss(LoopTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = penalised(model, inputs)
        self.backward(loss)
        return loss.detach()


class InTrainingStep(LoopTrainer):
    def training_step(self, model, inputs, *count):
        loss = penalised(model, inputs)
        self.backward(loss)
        return loss.detach()


class InPhase(LoopTrainer):
    def compute_gradients(self, run, window):
        return sum(self.backward(penalised(run.model, batch)) for batch in window.batches)


class InPhaseByName(LoopTrainer):
    def compute_gradients(self, run, window):
        losses = [
            penalised(self.model, {key: value.clone() for key, value in batch.items()}) for batch in window.batches
        ]
        return sum(self.backward(loss, batch) for loss, batch in zip(losses, window.batches, strict=True))


WAYS = [Extra, Whole, Both, InTwoParts, InComputeLoss, InTrainingStep, InPhase, InPhaseByName]


@pytest.mark.parametrize(("task", "ranks"), [("plain", 1), ("classifier", 1), ("causal", 1), ("causal", 2)])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_gives_the_plain_loop(way, task, ranks):
    case = sgd_case(task, **({"rows": 28, "per_device_train_batch_size": 2, **ACROSS} if ranks == 2 else {}))
    case = case.but(learning_rate=0.1, num_train_epochs=1)
    expected, losses = plain_loop(case, loss=penalised, ranks=ranks)

    def work(rank):
        trainer = case.train(way)
        return flat(trainer.model), [entry["loss"] for entry in trainer.state.log_history[:-1]]

    for weights, logged in on_ranks(ranks, work):
        assert error(case, weights, expected) < 1e-5
        assert logged == pytest.approx(losses, abs=1e-4)


def test_backward_in_any_order():
    class Reversed(LoopTrainer):
        def compute_gradients(self, run, window):
            return sum(map(self.backward, [model_loss(run.model, batch) for batch in window.batches][::-1]))

    case = sgd_case("causal")
    assert error(case, case.train(Reversed).model, plain_loop(case)[0]) < 1e-5


@stock.needs("4.46", "weighing by labels")
def test_backward_refuses_to_guess_the_batch():
    class Summed(LoopTrainer):
        def compute_gradients(self, run, window):
            return self.backward(sum(model_loss(run.model, batch) for batch in window.batches))

    with pytest.raises(RuntimeError, match="can't tell which batch"):
        sgd_case("causal").train(Summed)


@stock.needs("4.46", "weighing by labels")
def test_a_mean_is_weighed_by_predicted_tokens_whatever_stock_counts():
    class FirstTokenLabelled(Case):
        def data(self):
            return [{**row, "labels": row["input_ids"]} for row in super().data()]

    case = FirstTokenLabelled(**vars(sgd_case("causal")))
    assert error(case, case.train(Whole).model, plain_loop(case, loss=penalised)[0]) < 1e-5


@pytest.mark.parametrize("way", [Extra, Both])
def test_extra_losses_are_logged_in_training_and_evaluation(way):
    case = sgd_case("causal", learning_rate=0.0, eval_strategy="epoch", num_train_epochs=1)
    outcome = observe(case.but(extras=lambda _: {"compute_metrics": lambda p: {"rows": len(p.predictions)}}), way)
    _, penalties = plain_loop(case, loss=lambda m, b: size_penalty(b, m(**b).logits))
    assert outcome.logged("penalty")[0] == pytest.approx(penalties[0], rel=1e-5)
    held_out, model = collate(TASKS["causal"].rows(5, seed=2)), case.model()
    assert outcome.logged("eval_penalty") == pytest.approx([size_penalty(held_out, model(**held_out).logits).item()])
    assert outcome.logged("eval_loss") == pytest.approx([penalised(model, held_out).item()])
    assert outcome.logged("eval_rows") == [5]


@pytest.mark.parametrize(
    ("name", "hook", "message"),
    [
        (
            "extra_losses",
            lambda self, inputs, out: {"dead": out["logits"].detach().mean()},
            r"'dead'\] carries no grad",
        ),
        ("extra_losses", lambda self, inputs, out: {"dead": 0.5}, "carries no gradient"),
        ("extra_losses", lambda self, inputs, out: {"wide": out["logits"]}, "must be the batch's mean"),
        ("extra_losses", lambda self, inputs, out: out["loss"], "must return a dict"),
        ("loss_and_metrics", lambda self, model, inputs: (model(**inputs)["loss"].detach(), {}), "carries no gradient"),
        ("loss_and_metrics", lambda self, model, inputs: model(**inputs)["loss"], r"must return \(loss, dict"),
        ("loss_and_metrics", lambda self, model, inputs: (self.backward(torch.ones(())), {}), "carries a gradient"),
        (
            "finalize",
            lambda self, run: self.backward(torch.ones((), requires_grad=True)),
            "only works during a step",
        ),
    ],
)
def test_a_loss_that_would_train_nothing_raises(name, hook, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        Case().train(type("Broken", (LoopTrainer,), {name: hook}))


def test_a_training_step_that_would_skip_the_hooks_raises():
    with pytest.raises(RuntimeError, match="extra_losses would be skipped"):
        Case().train(type("Skipping", (InTrainingStep, Extra), {}))


@pytest.mark.parametrize("registered", [False, True])
def test_a_parameter_outside_the_model_is_averaged_and_zeroed(registered):
    def subclass(base):
        class Offset(in_order(base)):
            def prepare(self, run):
                self.offset = torch.nn.Parameter(torch.zeros(()))
                self.second = torch.optim.SGD([self.offset], lr=0.1)
                if registered:
                    self.register_state("second", self.second)
                else:
                    self.optimizer = torch.optim.SGD([*self.model.parameters(), self.offset], lr=0.1)
                super().prepare(run)

            def extra_losses(self, inputs, outputs):
                return {"offset": self.offset * (1 + 2 * self.args.process_index)}

            def optimizer_step(self, run, window):
                super().optimizer_step(run, window)
                if registered:
                    self.second.step()

        return Offset

    case = sgd_case("plain", rows=28, per_device_train_batch_size=2, subclass=subclass)
    # Six updates, each with the mean of the two processes' gradients, 1 and 3.
    assert on_ranks(2, lambda rank: case.train(LoopTrainer).offset.item()) == pytest.approx([-1.2, -1.2])


@pytest.mark.parametrize("task", ["plain", "causal"])
def test_the_default_whole_loss_is_a_mean_even_if_compute_loss_is_always_a_share(task):
    class Sharing(LoopTrainer):
        loss_is_scaled_for_ga = True

        def compute_loss(self, model, inputs, return_outputs=False, **count):
            return model(**inputs)["loss"] / self.current_gradient_accumulation_steps

    class Doubled(Sharing):
        def loss_and_metrics(self, model, inputs):
            return 2 * super().loss_and_metrics(model, inputs)[0], {}

    case = sgd_case(task)
    assert error(case, case.but(learning_rate=0.05).train(Doubled).model, case.train(Sharing).model) < 1e-5
