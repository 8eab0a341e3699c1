"""A window gives the update and the logged loss of the same loss on one large batch, whoever has written it."""

import argparse
import collections
import logging
import random
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from looptrainer import LoopOptions, LoopTrainer, TrainingSession, declare_reduction
from tests.harness import losses, stock
from tests.harness.case import isolated, looping
from tests.harness.evaluation import wide_llama
from tests.harness.losses import TERMS, collate, entropy, logits_of
from tests.harness.oracle import RATE, chunks, descend, error, flat, gradients_of, sgd_case
from tests.harness.ranks import on_ranks
from tests.harness.tasks import SIZES

ROWS = losses.rows(14)


def case_of(rows=ROWS, size=2, steps=4, **options):
    parts = {"train_dataset": rows, "data_collator": collate}
    options = {"wrap": wide_llama, "per_device_train_batch_size": size, "gradient_accumulation_steps": steps, **options}
    return sgd_case("causal", num_train_epochs=1, extras=lambda model: parts, **options)


def on_large_batches(case, loss, ranks=1):
    model, values = case.model().train(), []
    size = case.option("per_device_train_batch_size") * case.option("gradient_accumulation_steps") * ranks
    for window in chunks(case.extras(model)["train_dataset"], size):
        value = loss(model, collate(window))
        descend(list(model.parameters()), gradients_of(value, list(model.parameters())))
        values.append(value.item())
    return model, values


def assert_as_one_batch(case, base, loss, ranks=1):
    def work(rank):
        trainer = case.train(base)
        return flat(trainer.model), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    results, (expected, values) = on_ranks(ranks, work), on_large_batches(case, loss, ranks)
    for weights, logged in results:
        assert error(case, weights, expected) < 1e-4
        assert logged == pytest.approx(values, rel=1e-4, abs=1e-4)


def loss_of(*weighted_terms):
    def loss(model, batch):
        logits = logits_of(model, batch)
        return sum(weight * TERMS[name](logits, batch) for weight, name in weighted_terms)

    return loss


def by_compute_loss(loss):
    class Own(LoopTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model, inputs)

    return Own


def by_compute_loss_divided(loss):
    class Own(LoopTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            return loss(model, inputs) * (1.0 / self.args.gradient_accumulation_steps)

    return Own


def by_training_step(loss):
    class Own(LoopTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            value = loss(model.train(), self._prepare_inputs(inputs))
            self.accelerator.backward(value)
            return value.detach() / self.args.gradient_accumulation_steps

    return Own


def by_tensor_backward(loss):
    class Own(LoopTrainer):
        def training_step(self, model, inputs):
            value = loss(model.train(), inputs) / self.args.gradient_accumulation_steps
            value.backward()
            return torch.tensor(value.item())

    return Own


def by_hook(loss):
    return type("Own", (LoopTrainer,), {"loss_and_metrics": lambda self, model, inputs: (loss(model, inputs), {})})


def by_backward(loss):
    class Own(LoopTrainer):
        def loss_and_metrics(self, model, inputs):
            self.backward(value := loss(model, inputs))
            return value.detach(), {}

    return Own


WAYS = [by_compute_loss, by_compute_loss_divided, by_training_step, by_tensor_backward, by_hook, by_backward]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("name", TERMS)
def test_one_term(name, size):
    """The last micro-batch has one row."""
    loss = loss_of((1, name))
    assert_as_one_batch(case_of(ROWS[:13], size=size, steps=4 if size < 3 else 3), by_compute_loss(loss), loss)


@pytest.mark.parametrize("name", TERMS)
def test_a_term_beside_one_of_another_kind(name):
    loss = loss_of((0.3, name), (0.1, "real tokens"))
    assert_as_one_batch(case_of(size=3, steps=3), by_compute_loss(loss), loss)


@pytest.mark.parametrize("seed", range(40))
def test_random_losses(seed):
    rng = random.Random(seed)
    terms = [(rng.choice([0.05, 0.1, 0.25, 0.5, -0.1]), name) for name in rng.sample(list(TERMS), rng.randint(1, 4))]
    way, size, steps, ranks = rng.choice(WAYS), rng.randint(1, 4), rng.randint(2, 4), 1 + (seed % 5 == 0)
    count = rng.randint(5, 14) if ranks == 1 else 2 * size * (steps + 1)  # Accelerate would fill a last batch up.
    loss = loss_of(*terms)
    assert_as_one_batch(case_of(losses.rows(count, seed), size, steps), way(loss), loss, ranks)


def model_loss(model, batch):
    return entropy(logits_of(model, batch), batch)


def model_case(rows=ROWS, **options):
    def plain(batch):
        return {key: value for key, value in collate(batch).items() if key not in ("keep", "w")}

    return case_of(rows, **options).but(extras=lambda model: {"train_dataset": rows, "data_collator": plain})


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_model_under_any_name_with_first_labels_and_a_micro_batch_without_any(ranks, smoothing):
    rows = losses.rows(20)
    for row in rows[2:4] + rows[8:10]:
        row["labels"] = [-100] * len(row["labels"])
    kind = type("Mine", (transformers.LlamaForCausalLM,), {})
    case = model_case(rows, steps=3, wrap=lambda _: wide_llama(kind=kind), label_smoothing_factor=smoothing)

    def loss(model, batch):
        return entropy(logits_of(model, batch), batch, label_smoothing=smoothing)

    assert_as_one_batch(case, LoopTrainer, loss, ranks)


@pytest.mark.parametrize("name", ["real tokens", "labels, selected", "rows, by len", "labels, by item", "a sum"])
def test_a_model_s_own_loss_over_several_windows(name):
    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels=None):
            outputs = super().forward(input_ids, attention_mask)
            batch = {"attention_mask": attention_mask, "labels": labels}
            return outputs if labels is None else {"loss": TERMS[name](outputs.logits, batch)}

    case = model_case(steps=2, wrap=lambda _: wide_llama(kind=Model))
    assert_as_one_batch(case, LoopTrainer, loss_of((1, name)))


@pytest.mark.parametrize("way", [by_compute_loss, by_backward])
def test_a_masked_mean_in_a_micro_batch_without_labels(way):
    rows = losses.rows(8)
    for row in rows[:2]:
        row["labels"] = [-100] * len(row["labels"])
    names = "labels, divided first", "labels, selected", "labels, by item", "labels, in place", "class weights"
    loss = loss_of(*((0.2, name) for name in names))
    assert_as_one_batch(case_of(rows), way(loss), loss)


@stock.needs("4.46", "the label count")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("how", ["tensor", "int", "folded", "times processes"])
def test_a_loss_that_divides_by_the_label_count(how, ranks):
    class Own(LoopTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = logits_of(model, inputs)
            total, own = entropy(logits, inputs, reduction="sum"), losses.scored(inputs).sum().item()
            share = {
                "tensor": lambda: 2 * total / num_items_in_batch,
                "int": lambda: 2 * total / int(num_items_in_batch),
                "folded": lambda: entropy(logits, inputs) * (2 * own / float(num_items_in_batch)),
                "times processes": lambda: 2 * total / num_items_in_batch * self.accelerator.num_processes,
            }[how]()
            return share + 0.1 * TERMS["elements"](logits, inputs)

    assert_as_one_batch(case_of(losses.rows(16), steps=2), Own, loss_of((2, "labels"), (0.1, "elements")), ranks)


def test_a_loss_that_gives_torch_keywords_only():
    def loss(model, batch):
        return torch.square(input=logits_of(model, batch)[:, 0]).mean()

    assert_as_one_batch(case_of(), by_compute_loss(loss), loss)


@stock.needs("4.46", "compute_loss_func")
def test_compute_loss_func():
    def function(outputs, labels, num_items_in_batch=None):
        return entropy(outputs.logits, {"labels": labels}, weight=losses.CLASS_WEIGHTS)

    case = model_case()
    with_function = case.but(extras=lambda model: {**case.extras(model), "compute_loss_func": function})
    assert_as_one_batch(with_function, LoopTrainer, loss_of((1, "class weights")))


def test_extra_losses_are_weighted_and_logged_one_by_one():
    names = "rows", "real tokens", "a sum"

    class Own(LoopTrainer):
        def extra_losses(self, inputs, outputs):
            return {name: 0.1 * TERMS[name](outputs.logits, inputs) for name in names}

    assert_as_one_batch(model_case(size=3), Own, loss_of((1, "labels"), *((0.1, name) for name in names)))
    entry = model_case(size=3).train(Own).state.log_history[0]
    for name in names:
        assert entry[name] == pytest.approx(on_large_batches(case_of(size=3), loss_of((0.1, name)))[1][0], rel=1e-4)


def test_a_phase_that_runs_the_model_itself():
    loss = loss_of((1, "labels"), (0.1, "rows, by len"), (0.1, "a column's mask"))

    class Own(LoopTrainer):
        def compute_gradients(self, run, window):
            return sum(self.backward(loss(run.model, batch)) for batch in window.batches)

    assert_as_one_batch(case_of(size=3), Own, loss)


def test_terms_of_the_parameters_alone_and_learned_weights():
    def loss(model, batch):
        logits, scale = logits_of(model, batch), model.model.norm.weight[0]
        terms = [entropy(logits, batch) * torch.exp(-scale), TERMS["rows"](logits, batch), scale]
        return torch.stack(terms).mean() + 0.01 * sum(each.square().sum() for each in model.parameters())

    assert_as_one_batch(case_of(size=3), by_compute_loss(loss), loss)


def test_a_term_that_comes_and_goes_between_processes():
    def loss(model, batch):
        logits, rare = logits_of(model, batch), batch["input_ids"] == 7
        return entropy(logits, batch) + (logits[rare].square().mean() if rare.any() else 0)

    assert_as_one_batch(case_of(losses.rows(24), steps=3), by_compute_loss(loss), loss, ranks=2)


def test_a_guarded_count_that_is_zero_on_all_processes():
    rows = losses.rows(8)
    for row in rows[:4]:
        row["input_ids"] = [max(each, 3) for each in row["input_ids"]]
    loss = loss_of((1, "over few positives"))
    assert_as_one_batch(case_of(rows, size=1, steps=2), by_compute_loss(loss), loss, ranks=2)


def in_batch_negatives(model, batch):
    states = logits_of(model, batch)
    return functional.cross_entropy(states[:, 0] @ states[:, 1].T / 30, torch.arange(len(states)))


def test_in_batch_negatives_are_averaged_by_rows():
    def by_rows(model, batch):
        parts = [
            {key: value[start : start + 3] for key, value in batch.items()} for start in range(0, len(batch["w"]), 3)
        ]
        return sum(in_batch_negatives(model, part) * len(part["w"]) for part in parts) / len(batch["w"])

    assert_as_one_batch(case_of(size=3, steps=3), by_compute_loss(in_batch_negatives), by_rows)


@pytest.mark.parametrize("name", ["labels", "class weights", "rows, by len", "a sum", "a mask from the outputs"])
def test_side_effects_are_those_of_one_call_per_micro_batch(name):
    seen = []

    class Own(LoopTrainer):
        calls = 0

        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            self.calls += 1
            seen.append(len(inputs["labels"]))
            self.queue.append(inputs["w"].clone())
            self.total += inputs["w"].sum()
            self.flushes += self.calls % self.args.gradient_accumulation_steps == 0
            self.log({"seen": 1})
            return loss_of((1, name), (0.1, "real tokens"))(model, inputs)

    with isolated():
        trainer = case_of().build(Own)
        trainer.queue, trainer.total, trainer.flushes = collections.deque(maxlen=3), torch.zeros(()), 0
        trainer.train()
    assert (trainer.calls, seen, trainer.flushes) == (7, [2] * 7, 1)
    assert torch.equal(torch.cat(list(trainer.queue)), collate(ROWS[8:])["w"])
    assert trainer.total.item() == pytest.approx(sum(row["w"] for row in ROWS))
    assert sum("seen" in entry for entry in trainer.state.log_history) == 7


@pytest.mark.parametrize("failure", [torch.cuda.OutOfMemoryError("CUDA out of memory."), ValueError("no")])
def test_an_error_in_a_probe_is_no_answer(failure):
    def loss(model, batch):
        if not torch.is_grad_enabled():
            raise failure
        return loss_of((1, "rows, by len"))(model, batch)

    with isolated():
        trainer = case_of().build(by_compute_loss(loss))
        with pytest.raises(RuntimeError, match=f"raised {type(failure).__name__}.*declare_reduction"):
            trainer.train()
    assert torch.equal(flat(trainer.model), flat(wide_llama()))


def test_no_saved_tensor_is_read():
    """TRL's activation offloading can unpack each only once."""
    packed = {}

    def pack(tensor):
        packed[key := object()] = tensor
        return key

    loss = loss_of((1, "labels"), (0.1, "rows, weighted"))

    class Offloading(by_compute_loss(loss)):
        def training_step(self, *args):
            with torch.autograd.graph.saved_tensors_hooks(pack, packed.pop):
                return super().training_step(*args)

    assert_as_one_batch(case_of(), Offloading, loss)


class Opaque(torch.autograd.Function):
    """It computes its value where torch can't see, as a kernel does."""

    @staticmethod
    def forward(ctx, values, mask, how):
        ctx.weights = mask / (mask.sum().item() if how == "mean" else 40)
        return torch.tensor(float((values.detach().numpy() * ctx.weights.numpy()).sum()))

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.weights, None, None


def opaque(how, declare=lambda loss, batch: loss):
    def loss(model, batch):
        return declare(Opaque.apply(losses.each(logits_of(model, batch), batch), losses.scored(batch), how), batch)

    return loss


def test_a_kernel_that_sums_is_found_out():
    assert_as_one_batch(case_of(), by_compute_loss(opaque("sum")), opaque("sum"))


def test_a_kernel_s_mean_stops_the_run_and_shows_the_line_to_add():
    with pytest.raises(RuntimeError, match=r'labels or over rows.*declare_reduction\(loss, "labels"\)'):
        case_of().train(by_compute_loss(opaque("mean")))
    assert case_of(steps=1).train(by_compute_loss(opaque("mean"))).state.global_step == 7  # There it doesn't matter.


@pytest.mark.parametrize(
    "reduction",
    [
        lambda batch: "labels",
        lambda batch: losses.scored(batch).sum(),
        lambda _: lambda batch: losses.scored(batch).sum(),
    ],
    ids=["name", "tensor", "function"],
)
def test_a_declared_term(reduction):
    kernel = opaque("mean", lambda loss, batch: declare_reduction(loss, reduction(batch)))

    def loss(model, batch):
        return kernel(model, batch) + loss_of((0.1, "rows"))(model, batch)

    assert_as_one_batch(case_of(), by_compute_loss(loss), loss)


def test_declared_terms_that_come_and_go():
    def loss(model, batch):
        each, task = losses.by_row(logits_of(model, batch), batch), batch["input_ids"][:, 0] % 3
        return sum(
            declare_reduction(
                each[task == one].mean(), lambda batch, one=one: (batch["input_ids"][:, 0] % 3 == one).sum()
            )
            for one in task.unique().tolist()
        )

    assert_as_one_batch(case_of(), by_compute_loss(loss), loss)


def test_a_mean_for_each_column_is_refused():
    def loss(model, batch):
        mask = batch["keep"][:, :3]
        return ((logits_of(model, batch)[:, 0, :3].square() * mask).sum(0) / mask.sum(0).clamp(min=1)).mean()

    with pytest.raises(RuntimeError, match=r"a mean for each column.*in a loop"):
        case_of().train(by_compute_loss(loss))


def test_a_declaration_wins():
    def by_rows(model, batch):
        parts = [
            {key: value[start : start + 2] for key, value in batch.items()} for start in range(0, len(batch["w"]), 2)
        ]
        return sum(model_loss(model, part) for part in parts) / len(parts)

    declared = by_compute_loss(lambda model, batch: declare_reduction(model_loss(model, batch), "rows"))
    assert_as_one_batch(case_of(), declared, by_rows)
    assert_as_one_batch(model_case(), looping(loss_reduction="rows"), by_rows)
    assert_as_one_batch(
        case_of(), type("Equal", (by_compute_loss(model_loss),), {"loss_is_scaled_for_ga": False}), by_rows
    )
    assert_as_one_batch(case_of(), looping(by_compute_loss(opaque("mean")), loss_reduction="labels"), model_loss)


def test_a_reduction_that_doesn_t_exist_is_refused():
    with pytest.raises(ValueError, match="must be 'rows', 'labels'"):
        LoopOptions(loss_reduction="mean")
    with pytest.raises(ValueError, match="must be 'rows', 'labels'"):
        declare_reduction(torch.ones(()), "mean")


def test_a_stored_copy_of_the_accumulation_steps_is_asked_about():
    class Own(LoopTrainer):
        config = argparse.Namespace(accumulation=4)

        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            return model_loss(model, inputs) / self.config.accumulation

    with pytest.raises(RuntimeError, match="accumulation steps that it has in `accumulation`"):
        case_of().train(Own)


@stock.needs("4.52", "a torch that can run compiled code eagerly")
@pytest.mark.parametrize("name", ["labels", "rows", "a sum"])
def test_a_compiled_loss(name):
    torch.compiler.reset()
    compiled = torch.compile(TERMS[name], backend="aot_eager")
    own = by_compute_loss(lambda model, batch: compiled(logits_of(model, batch), batch))
    assert_as_one_batch(case_of(losses.rows(8)), own, loss_of((1, name)))


@stock.needs("4.52", "a torch that can run compiled code eagerly")
def test_a_compiled_model():
    torch.compiler.reset()
    assert_as_one_batch(model_case(torch_compile=True, torch_compile_backend="eager"), LoopTrainer, model_loss)


@stock.needs("4.38", "Mixtral")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=stock.needs("4.57", "compiling it"))])
def test_a_router_s_term(compiled):
    def mixture(_):
        torch.manual_seed(0)
        sizes = {**SIZES, "num_key_value_heads": 2, "num_local_experts": 4, "use_cache": False}
        config = transformers.MixtralConfig(**sizes, output_router_logits=True, router_aux_loss_coef=0.5)
        return transformers.MixtralForCausalLM(config)

    def loss(model, batch):
        return model(**{key: batch[key] for key in ("input_ids", "attention_mask", "labels")}).loss

    options = {"torch_compile": True, "torch_compile_backend": "eager"} if compiled else {}
    # The rows are equal, so the balancing term doesn't depend on how they are split.
    assert_as_one_batch(model_case(ROWS[:1] * 8, size=1, wrap=mixture, **options), LoopTrainer, loss)


def test_a_term_that_a_model_gains_during_the_run():
    class Growing(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels=None, **kwargs):
            outputs = super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **kwargs)
            if self.lm_head.weight[0, 0] != self.first:
                outputs.loss = outputs.loss + TERMS["elements"](outputs.logits, None)
            return outputs

    def growing(_):
        model = wide_llama(kind=Growing)
        model.first = model.lm_head.weight[0, 0].item()
        return model

    def loss(model, batch):
        return model(batch["input_ids"], batch["attention_mask"], batch["labels"]).loss

    assert_as_one_batch(model_case(steps=2, wrap=growing), LoopTrainer, loss)


def test_the_log_says_once_how_the_loss_is_weighted(caplog):
    with caplog.at_level(logging.INFO, "looptrainer"):
        case_of().train(by_compute_loss(loss_of((1, "labels"), (1, "a column's mask"), (1, "a sum"))))
    assert [message for message in caplog.messages if "The loss" in message] == [
        "The loss has terms that are weighted one by one: a mean over labels; "
        "a mean over a count that it takes from keep; a sum."
    ]


@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize(
    "terms",
    [["labels"], ["rows"], ["a sum"], ["class weights"], ["labels", "rows", "a sum"], ["a mask from the outputs"]],
    ids="+".join,
)
def test_a_session_s_loss(terms, calls):
    loss, case = loss_of(*((0.5, name) for name in terms)), case_of(ROWS[:11], steps=6)
    with isolated(), TrainingSession(trainer := case.build(LoopTrainer), max_steps=1) as session:
        for rows in [ROWS[:11]] if calls == 1 else [ROWS[:5], ROWS[5:6], ROWS[6:11]]:
            result = session.forward_backward(rows, loss)
        assert calls > 1 or result.loss == pytest.approx(session.forward(ROWS[:11], loss).loss, rel=1e-5)
        session.optim_step()
    expected, (value,) = on_large_batches(case, loss)
    assert error(case, trainer.model, expected) < 1e-4
    assert trainer.state.log_history[0]["loss"] == pytest.approx(value, abs=1e-4, rel=1e-5)


def test_gradients_from_before_a_pass_are_not_corrected_with_it():
    loss = loss_of((1, "a mask from the outputs"))

    class Twice(by_compute_loss(loss)):
        def compute_gradients(self, run, window):
            super().compute_gradients(run, window)
            return super().compute_gradients(run, window)

    case = case_of()
    assert error(case, case.but(learning_rate=RATE / 2).train(Twice).model, on_large_batches(case, loss)[0]) < 1e-4


def test_a_mean_s_count_takes_no_wait_for_the_device_in_a_micro_batch(monkeypatch):
    reads = collections.Counter()
    for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, read=read: reads.update([steps]) or read(self))

    def loss(model, batch):
        logits = model.lm_head(model.model.embed_tokens(batch["input_ids"]))
        return TERMS["class weights"](logits, batch) + TERMS["real tokens"](logits, batch)

    for steps in (2, 6):
        case_of(losses.rows(2 * steps), steps=steps).train(by_compute_loss(loss))
    assert reads[2] == reads[6]


def test_a_weight_that_warms_up_from_zero():
    def loss(model, batch):
        weight = (model.lm_head.weight[0, 0] != wide_llama().lm_head.weight[0, 0]).float()
        return model_loss(model, batch) + weight * loss_of((0.1, "rows, by len"))(model, batch)

    assert_as_one_batch(case_of(), by_compute_loss(loss), loss)


def test_a_probe_leaves_counters_outputs_and_generators_as_they_were():
    class Own(LoopTrainer):
        calls = 0

        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            Own.calls += 1
            self.counter["calls"] += 1
            self.array += 1
            self.outputs = model(inputs["input_ids"], inputs["attention_mask"])
            self.drawn.append(torch.rand((), generator=self.generator).item())
            return TERMS["rows, by len"](self.outputs.logits, inputs)

    with isolated():
        trainer, generator = case_of().build(Own), torch.Generator().manual_seed(0)
        trainer.counter, trainer.array, trainer.drawn = collections.Counter(other=1), np.zeros(1), []
        trainer.generator = torch.Generator().manual_seed(0)
        trainer.train()
    assert (Own.calls, trainer.counter, trainer.array[0]) == (7, {"other": 1, "calls": 7}, 7)
    assert trainer.drawn == [torch.rand((), generator=generator).item() for _ in range(7)]


def test_a_second_run_starts_from_the_state_before_the_first():
    class Own(LoopTrainer):
        calls = 0

        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            self.calls += 1
            in_step = self.calls <= 4 * (self.state.global_step + 1)
            return loss(model, inputs) * in_step

    loss = loss_of((1, "labels"), (0.1, "a mask from the outputs"))
    assert_as_one_batch(case_of(), Own, loss)


def test_a_probe_on_one_process_waits_for_no_other():
    loss = loss_of((1, "a rare sum first"))

    class Own(LoopTrainer):
        def loss_and_metrics(self, model, inputs):
            self.passes = getattr(self, "passes", 0) + 1
            return loss(model, inputs), {"rows": self.accelerator.gather(torch.ones(1)).sum()}

    assert_as_one_batch(case_of(losses.rows(24), steps=3), Own, loss, ranks=2)


def test_a_metric_that_is_kept_keeps_no_graph_alive():
    alive, kept = [], []

    class Marker(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            ctx.marker = marker = torch.nn.Identity()
            alive.append(weakref.ref(marker))
            return logits.clone()

    def loss(model, batch):
        assert not any(reference() for reference in alive)
        logits = logits_of(model, batch)
        kept.append((1 - Marker.apply(logits).square().mean()).detach())
        return entropy(logits, batch)

    assert case_of().train(by_compute_loss(loss)).state.global_step == 2
