"""unpad below a loss that it doesn't know: the loss gains if it ignores padding, and is still right if it reads it."""

import copy
import gc
import weakref

import pytest
import torch
from sam import Sam
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from looptrainer import LoopTrainer, compat
from tests.harness import stock
from tests.harness.architectures import counting, messages, one_update, path_of, rows_for, tiny, unpadding_error
from tests.harness.case import isolated, looping
from tests.harness.oracle import ACROSS, error, flat, sgd_case
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import assert_resumes_exactly, given
from tests.harness.sessions import calls_of, opened

pytestmark = [
    pytest.mark.usefixtures("_small_pieces"),
    pytest.mark.skipif(not compat.numbers_nodes(), reason="torch 2.0"),
]
ROUNDING = 1e-5
FLAT = "flat" if stock.since("4.53") else "trimmed"
ROWS = rows_for("causal")
CASE = sgd_case("causal")


def logits_of(model, inputs, **more):
    return model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"], **more).logits


def next_token_loss(logits, inputs, **more):
    return cross_entropy(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten(), **more)


def masked_mean(values, inputs):
    return (values * inputs["attention_mask"]).sum() / inputs["attention_mask"].sum()


class Smoothed(LoopTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = logits_of(model, inputs)
        loss = next_token_loss(logits, inputs, label_smoothing=0.1)
        return (loss, {"logits": logits}) if return_outputs else loss


def with_loss(loss):
    """`loss(trainer, model, inputs)`."""
    return type("Own", (LoopTrainer,), {"loss_and_metrics": lambda *args: (loss(*args), {})})


def with_term(term):
    """`term(logits, inputs)`."""
    return type("Own", (LoopTrainer,), {"extra_losses": lambda _, inputs, out: {"term": term(out.logits, inputs)}})


def hidden_states(trainer, model, inputs):
    outputs = model(**inputs, output_hidden_states=True)
    return outputs.loss + sum(masked_mean(each.square().mean(-1), inputs) for each in outputs.hidden_states)


def two_calls(trainer, model, inputs):
    others = {key: value[1:, :-1] for key, value in inputs.items()}
    unpadded = {"input_ids": inputs["input_ids"][:1, :2], "labels": inputs["input_ids"][:1, :2]}
    return model(**inputs).loss + model(**others).loss + model(**unpadded).loss


def in_place(trainer, model, inputs):
    logits = logits_of(model, inputs)
    logits /= 2
    return next_token_loss(logits, inputs)


def checkpointed_whole(trainer, model, inputs):
    return next_token_loss(checkpoint(logits_of, model, inputs, use_reentrant=False), inputs)


IGNORING = {
    "compute_loss": Smoothed,
    "a masked term": with_term(lambda logits, inputs: masked_mean(logits.logsumexp(-1).square(), inputs)),
    "hidden states": with_loss(hidden_states),
    "two calls": with_loss(two_calls),
    "in place": with_loss(in_place),
    "checkpointed as a whole": with_loss(checkpointed_whole),
}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", IGNORING)
def test_a_loss_that_ignores_padding_gains(name, checkpointing):
    model, options = (
        counting(tiny("llama")),
        {"gradient_checkpointing": checkpointing, "per_device_train_batch_size": 7},
    )
    one_update(IGNORING[name], model, ROWS, **options)
    padded = sum(model.computed)
    distance, said = unpadding_error(model, ROWS, base=IGNORING[name], **options)
    assert (distance < ROUNDING, path_of(said)) == (True, FLAT)
    assert sum(model.computed) < 0.8 * padded


@pytest.mark.parametrize("side", ["right", "left"])
def test_label_smoothing(side):
    distance, said = unpadding_error(tiny("llama"), ROWS, side, label_smoothing_factor=0.1)
    assert (distance < ROUNDING, path_of(said)) == (True, FLAT)


@pytest.mark.parametrize("kind", ["rows", "tokens"])
def test_an_encoder_under_a_weighted_loss(kind):
    def weighted(trainer, model, inputs):
        return cross_entropy(logits_of(model, inputs).view(-1, 2), inputs["labels"].view(-1), torch.tensor([1.0, 3.0]))

    distance, said = unpadding_error(tiny("bert", kind), rows_for(kind), base=with_loss(weighted))
    assert (distance < ROUNDING, path_of(said)) == (True, "trimmed")


def test_a_teacher_gains_too():
    teacher = tiny("llama", num_hidden_layers=1).eval()

    def distilling(trainer, model, inputs):
        with torch.no_grad():
            wanted = logits_of(teacher, inputs).softmax(-1)
        return masked_mean(-(wanted * logits_of(model, inputs).log_softmax(-1)).sum(-1), inputs)

    def loss_and_metrics(self, model, inputs):
        return distilling(self, model, inputs), {}

    base, tokens = type("Own", (LoopTrainer,), {"loss_and_metrics": loss_and_metrics, "teacher": teacher}), []
    teacher.get_input_embeddings().register_forward_hook(lambda _, args, output: tokens.append(args[0]))
    assert unpadding_error(tiny("llama"), ROWS, base=base)[0] < ROUNDING
    assert tokens[-1].ne(0).all()


@stock.needs("4.51", "a torch that counts operations")
def test_the_head_computes_real_rows_and_backpropagates_those_with_a_label():
    from torch.utils._python_dispatch import TorchDispatchMode

    forward, backward = [], []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.mm.default and args[1].shape in ((32, 101), (101, 32)) and model.training:
                (forward if args[1].shape[1] == 101 else backward).append(len(args[0]))
            return function(*args, **(kwargs or {}))

    class Watching(looping(Smoothed, unpad=True)):
        def compute_gradients(self, run, window):
            nonlocal model
            model = self.model.model
            with Products():
                return super().compute_gradients(run, window)

    model = tiny("llama", vocab_size=101)
    one_update(Watching, model, ROWS[:4])
    assert forward == [sum(len(row["input_ids"]) for row in ROWS[:4])]
    assert backward == [sum(label != -100 for row in ROWS[:4] for label in row["labels"])]


def test_a_gradient_penalty_through_lora_and_the_head():
    peft = pytest.importorskip("peft")

    def penalised(trainer, model, inputs):
        loss = model(**inputs).loss
        if not torch.is_grad_enabled():
            return loss
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return loss + sum(each.square().sum() for each in torch.autograd.grad(loss, trained, create_graph=True))

    model = peft.get_peft_model(tiny("llama", attention="eager"), peft.LoraConfig(r=2, init_lora_weights=False))
    assert unpadding_error(model, ROWS[:4], base=with_loss(penalised))[0] < 1e-4


def through_a_hook(trainer, model, inputs):
    seen = []
    hook = trainer.model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: seen.append(output))
    loss = model(**inputs).loss
    hook.remove()
    return loss + seen[0].square().mean()


def detached(trainer, model, inputs):
    outputs = model(**inputs)
    return outputs.loss * outputs.logits.detach().std()


def damped(trainer, model, inputs):
    outputs = model(**inputs, output_hidden_states=True)
    if torch.is_grad_enabled():
        outputs.hidden_states[1].register_hook(lambda gradient: gradient / 10)
    return outputs.loss


def salient(trainer, model, inputs):
    outputs = model(**inputs, output_hidden_states=True)
    if not torch.is_grad_enabled():
        return outputs.loss
    return outputs.loss * (1 + torch.autograd.grad(outputs.loss, outputs.hidden_states[1], retain_graph=True)[0].norm())


def normalised(trainer, model, inputs):
    outputs, before = model(**inputs), getattr(trainer, "size", 1)
    trainer.size = outputs.logits.std().item()
    return outputs.loss / before


def by_the_largest(trainer, model, inputs):
    logits = logits_of(model, inputs)
    return next_token_loss(logits / logits.detach().abs().max(), inputs)


def logging_it(trainer, model, inputs):
    outputs = model(**inputs)
    trainer.log({"size": outputs.logits.std().item()})
    return outputs.loss


READING = {
    "a hook on a hidden state's gradient": with_loss(damped),
    "a hidden state's gradient": with_loss(salient),
    "a running mean": with_loss(normalised),
    "the largest logit": with_loss(by_the_largest),
    "a logged figure": with_loss(logging_it),
    "an unmasked z-loss": with_term(lambda logits, inputs: 0.1 * logits.logsumexp(-1).square().mean()),
    "a faint one": with_term(lambda logits, inputs: 1e-9 * logits.square().mean()),
    "the last column": with_term(lambda logits, inputs: logits[:, -1].square().mean()),
    "a detached weight": with_loss(detached),
    "a hook": with_loss(through_a_hook),
    "unmasked hidden states": with_loss(
        lambda trainer, model, inputs: model(**inputs, output_hidden_states=True).hidden_states[1].square().mean()
    ),
}


@pytest.mark.parametrize("name", READING)
def test_a_loss_that_reads_padding_gets_the_padded_gradient(name):
    distance, said = unpadding_error(tiny("llama"), ROWS, base=READING[name])
    assert (distance, path_of(said)) == (0, "plain")


@pytest.mark.parametrize("recorded", [False, True])
def test_so_does_one_whose_metric_reads_it(recorded):
    class Measuring(LoopTrainer):
        def loss_and_metrics(self, model, inputs):
            outputs = model(**inputs)
            if recorded:
                self.record_metric("size", outputs.logits.std())
            return outputs.loss, {} if recorded else {"size": outputs.logits.std()}

    plain, ours = (CASE.but(max_steps=1).train(looping(Measuring, unpad=unpad)) for unpad in (False, True))
    assert ours.state.log_history[0]["size"] == plain.state.log_history[0]["size"]


def test_what_a_training_step_reads_outside_of_compute_loss_is_padded():
    sizes = []

    class Looking(LoopTrainer):
        def training_step(self, model, inputs, *args, **kwargs):
            with torch.no_grad():
                sizes.append(logits_of(model, inputs).std().item())
            return super().training_step(model, inputs, *args, **kwargs)

    distance, said = unpadding_error(tiny("llama"), ROWS[:4], base=Looking)
    assert (distance < ROUNDING, path_of(said), len(set(sizes))) == (True, FLAT, 1)


class LaterReadsPadding(LoopTrainer):
    """Only the second update's loss does, and only on the first process."""

    def extra_losses(self, inputs, outputs):
        weight = 0.1 * (self.state.global_step == 1 and self.args.process_index == 0)
        return {"z": weight * outputs.logits.square().mean((1, 2)).mean()}


class SamLater(Sam, LaterReadsPadding):
    pass


@pytest.mark.parametrize("base", [LaterReadsPadding, SamLater])
def test_a_loss_that_begins_to_read_padding_is_noticed_by_its_gradient(base):
    with messages() as said:
        plain, ours = (CASE.train(looping(base, unpad=unpad)) for unpad in (False, True))
    assert error(CASE, ours.model, plain.model) < 1e-4
    assert (path_of(said[:1]), path_of(said[1:])) == (FLAT, "plain")
    for key in ("loss", "z") if base is LaterReadsPadding else ("loss",):
        first, second = ([entry[key] for entry in run.state.log_history[:-1]] for run in (plain, ours))
        assert second == pytest.approx(first, rel=1e-3)


def test_then_all_processes_run_the_window_again():
    def work(rank):
        case = CASE.but(**ACROSS, rows=48, num_train_epochs=2)
        plain, ours = (case.train(looping(LaterReadsPadding, unpad=unpad)) for unpad in (False, True))
        return flat(ours.model), error(case, ours.model, plain.model)

    first, second = on_two_ranks(work)
    assert torch.equal(first[0], second[0])
    assert first[1] < 1e-4


def test_and_a_resume_stays_on_the_plain_path():
    case = CASE.but(dropout=0.2, save_strategy="steps", save_steps=1)
    assert_resumes_exactly(case, looping(LaterReadsPadding, unpad=True), steps=[1, 2, 3])


def test_a_session_s_losses_are_judged_one_by_one_and_what_is_pending_is_kept():
    weight = 0

    def smoothed(model, batch):
        return next_token_loss(logits_of(model, batch), batch, label_smoothing=0.1)

    def changing(model, batch):
        logits = logits_of(model, batch)
        return next_token_loss(logits, batch) + weight * logits[:, -1].square().mean()

    def run(base):
        nonlocal weight
        with isolated(), messages() as said, opened(CASE.but(wrap=counting), base) as session:
            rows, losses, tokens = calls_of(CASE)[0], [], []
            for loss_fn, weight in [(changing, 0), (changing, 1), (smoothed, 0)]:  # noqa: B007
                losses.append(session.forward_backward(rows[:8], loss_fn=loss_fn).loss)
                tokens.append(sum(session.model.computed))
                session.model.computed.clear()
            gradient = torch.cat([parameter.grad.flatten() for parameter in session.model.parameters()])
        return gradient, losses, tokens, said

    (expected, losses, padded, _), (got, own_losses, tokens, said) = run(LoopTrainer), run(looping(unpad=True))
    assert (got - expected).norm() < ROUNDING * expected.norm()
    assert own_losses == pytest.approx(losses, rel=ROUNDING)
    assert (tokens[2] < padded[2], path_of(said)) == (True, "plain")


@pytest.mark.parametrize(("base", "way"), [(Smoothed, FLAT), (READING["an unmasked z-loss"], "plain")])
def test_an_evaluation(base, way):
    def score(base):
        found = []
        CASE.but(drive=lambda trainer: found.append(trainer.evaluate()["eval_loss"])).train(base)
        return found[0]

    with messages() as said:
        assert score(looping(base, unpad=True)) == pytest.approx(score(base), rel=ROUNDING)
    assert path_of(said) == way


def test_the_trial_leaves_no_trace_in_the_loss_s_own_state():
    class Counting(looping(Smoothed, unpad=True)):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.seen = []

        def compute_loss(self, model, inputs, *args, **kwargs):
            self.seen.append(copy.copy(inputs))
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            inputs.pop("labels")
            return loss

    assert len(CASE.but(max_steps=2).train(Counting).seen) == 6


@pytest.mark.parametrize("precision", [{}, {"bf16": True}], ids=str)
@stock.needs("5.3", "is_causal as a keyword")
def test_a_keyword_that_changes_attention_is_not_laid_out(precision):
    base = with_loss(lambda trainer, model, inputs: model(**inputs, is_causal=False).loss)
    distance, said = unpadding_error(tiny("llama"), ROWS, base=base, **precision)
    assert distance < (2e-2 if precision else ROUNDING)
    assert "is called with is_causal" in said[0]


def test_a_window_that_is_run_again_starts_from_the_loss_s_earlier_state():
    class WithMemory(LaterReadsPadding):
        def init_state(self, run):
            self.bank = [1.0]

        def extra_losses(self, inputs, outputs):
            self.bank.append(1.1 * self.bank[-1])
            return {
                **super().extra_losses(inputs, outputs),
                "bank": self.bank[-1] * outputs.logits[:, 0].square().mean(),
            }

    plain, ours = (CASE.train(looping(WithMemory, unpad=unpad)) for unpad in (False, True))
    assert error(CASE, ours.model, plain.model) < 1e-4
    assert ours.bank == plain.bank


def test_a_hook_that_is_first_read_later_gets_the_padded_shape():
    def later(trainer, model, inputs):
        seen = []
        hook = trainer.model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: seen.append(output))
        loss = model(**inputs).loss
        hook.remove()
        return loss + seen[0][inputs["attention_mask"].bool()].mean() if trainer.state.global_step else loss

    plain, ours = (CASE.train(looping(with_loss(later), unpad=unpad)) for unpad in (False, True))
    assert error(CASE, ours.model, plain.model) < 1e-4


def test_processes_try_a_loss_together_as_it_may_exchange_tensors():
    class Exchanging(Smoothed):
        def compute_loss(self, *args, **kwargs):
            torch.distributed.all_reduce(torch.ones(1))
            return super().compute_loss(*args, **kwargs)

    rows = [
        row if index // 4 % 2 else {key: each[-4:] for key, each in row.items()}
        for index, row in enumerate(CASE.data())
    ]
    case = given(CASE.but(**ACROSS, num_train_epochs=1), train_dataset=lambda: rows[:24])

    def work(rank):
        plain, ours = (case.train(looping(Exchanging, unpad=unpad, loss_reduction="labels")) for unpad in (False, True))
        return error(case, ours.model, plain.model)

    assert max(on_two_ranks(work)) < 1e-4


def test_a_loss_whose_calls_can_not_be_laid_out_is_tried_once():
    def embedded(trainer, model, inputs):
        states = trainer.model.get_input_embeddings()(inputs["input_ids"])
        return model(inputs_embeds=states, attention_mask=inputs["attention_mask"], labels=inputs["labels"]).loss

    def watched(model):
        model.register_forward_hook(lambda *_: calls.append(1))
        return model

    calls = []
    CASE.but(wrap=watched).train(looping(with_loss(embedded), unpad=True, loss_reduction="labels"))
    assert len(calls) == 2 * CASE.batches + 1


def test_a_teacher_that_is_dropped_is_freed():
    class Dropping(looping(Smoothed, unpad=True)):
        def init_state(self, run):
            self.teacher = tiny("llama")
            self.alive = weakref.ref(self.teacher.model)

        def run_step(self, run, window):
            self.teacher = self.teacher if self.state.global_step < 1 else None
            super().run_step(run, window)

        def finalize(self, run):
            gc.collect()
            assert self.alive() is None
            return super().finalize(run)

    assert CASE.but(max_steps=3).train(Dropping).state.global_step == 3


@pytest.mark.parametrize("base", [LoopTrainer, Smoothed])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_begins_to_change_a_layer_by_position_gets_the_padded_shape(base, in_place):
    class Steering(base):
        def init_state(self, run):
            def steer(module, args, output):
                change = self.state.global_step * 0.1 * torch.arange(output.shape[1])[:, None]
                return None if not self.state.global_step else output.add_(change) if in_place else output + change

            self.model.model.layers[0].mlp.register_forward_hook(steer)

    with messages() as said:
        plain, ours = (CASE.but(max_steps=3).train(looping(Steering, unpad=unpad)) for unpad in (False, True))
    assert error(CASE, ours.model, plain.model) < 1e-4
    assert any("a forward hook changes" in message for message in said)
