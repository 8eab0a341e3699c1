"""Swapping the class name changes nothing that a user can observe."""

import math
from functools import partial

import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import EarlyStoppingCallback

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.callbacks import at
from tests.harness.case import DEFAULTS, PLAIN_SGD, Case, looping
from tests.harness.differential import compare, observe
from tests.harness.peers import mixed
from tests.harness.stock import needs
from tests.harness.tasks import TASKS, with_lora

EVERYTHING = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_strategy": "steps",
    "save_steps": 2,
    "warmup_steps": 2,
    "weight_decay": 0.1,
    "disable_tqdm": False,
}
BEST = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
BEST |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": False}


def scored(*callbacks):
    """An evaluation metric that is best after the second update and worse ever after."""

    def extras(model):
        scores = iter([5, 1, *range(2, 100)])
        return {"compute_metrics": lambda _: {"score": next(scores)}, "callbacks": [make() for make in callbacks]}

    return extras


def checkpoints(outcome):
    return sorted({name.split("/")[1] for name in outcome.observed["files"] if name.startswith("out/checkpoint-")})


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("options", [EVERYTHING, PLAIN_SGD], ids=["everything", "sgd"])
def test_every_kind_of_model(task, options):
    outcome = compare(Case(task, options))
    assert outcome.trainer.state.epoch == 2
    assert outcome.events.count("on_train_begin") == 1


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 1},
        {"gradient_accumulation_steps": 10},
        {"max_steps": 2},
        {"max_steps": 7},
        {"num_train_epochs": 1.5},
        {"num_train_epochs": 0.4},
        {"dataloader_drop_last": True},
        {"dataloader_num_workers": 1},
        {"logging_strategy": "epoch", "eval_strategy": "epoch", "save_strategy": "epoch"},
        {"logging_strategy": "no"},
        {"logging_first_step": True, "logging_steps": 3},
        {**EVERYTHING, "logging_steps": 0.4, "eval_steps": 0.5, "save_steps": 0.7},
        {**EVERYTHING, "eval_delay": 3},
        {**EVERYTHING, "save_steps": 1, "save_total_limit": 2},
        {"lr_scheduler_type": "cosine", "max_grad_norm": 0.01},
        {"skip_memory_metrics": False, "max_steps": 1},
        {"optim": "adafactor"},
        pytest.param({**EVERYTHING, "eval_on_start": True}, marks=needs("4.42", "eval_on_start")),
        pytest.param({**EVERYTHING, "save_only_model": True}, marks=needs("4.36", "save_only_model")),
    ],
    ids=lambda options: ",".join(f"{key}={value}" for key, value in options.items() if EVERYTHING.get(key) != value),
)
def test_arguments(options):
    assert compare(Case(options=dict(options))).output.global_step > 0


@pytest.mark.parametrize("task", ["plain", "causal"])
@pytest.mark.parametrize("max_steps", [2, 7])
def test_iterable_dataset(task, max_steps):
    options = {"max_steps": max_steps, "eval_strategy": "epoch"}
    assert compare(Case(task, options, stream=True)).output.global_step == max_steps


def test_stream_that_runs_dry(caplog):
    case = Case(options={"max_steps": 50}, rows=24, stream=True)

    def read_once(trainer):
        trainer.train_dataset.rows = iter(trainer.train_dataset.rows)
        return trainer.train()

    def undispatched(base):
        class Undispatched(base):  # accelerate's dispatcher raises on an empty stream
            def get_train_dataloader(self):
                return torch.utils.data.DataLoader(self.train_dataset, batch_size=4, collate_fn=self.data_collator)

        return Undispatched

    assert compare(case.but(drive=read_once, subclass=undispatched)).output.global_step < 50
    assert "gave no batch in epoch 1" in caplog.text


def test_several_evaluation_sets():
    sets = {"near": TASKS["plain"].rows(5, seed=2), "far": TASKS["plain"].rows(3, seed=3)}
    options = {**BEST, "metric_for_best_model": "far_loss"}
    outcome = compare(Case(options=options, extras=lambda model: {"eval_dataset": sets}))
    assert len(outcome.logged("eval_near_loss")) == len(outcome.logged("eval_far_loss")) == outcome.output.global_step


def test_early_stopping():
    assert compare(Case(options=BEST, extras=scored(lambda: EarlyStoppingCallback(2)))).output.global_step == 4


@pytest.mark.parametrize("limit", [None, 1, 2])
def test_best_model_and_rotation(limit):
    outcome = compare(Case(options={**BEST, "save_total_limit": limit}, extras=scored()))
    assert outcome.trainer.state.best_model_checkpoint == "out/checkpoint-2"
    assert len(checkpoints(outcome)) == (limit or outcome.output.global_step)


@needs("4.47", "save_strategy='best'")
def test_saving_only_the_best():
    options = {**BEST, "save_strategy": "best", "load_best_model_at_end": False}
    case = Case(options=options, extras=scored())
    outcome = observe(case, LoopTrainer) if stock.between("4.50", "5.4") else compare(case)  # stock names no best there
    assert checkpoints(outcome)[:2] == ["checkpoint-1", "checkpoint-2"]
    assert outcome.trainer.state.best_model_checkpoint == f"out/{checkpoints(outcome)[-1]}"


@pytest.mark.parametrize(
    ("event", "step", "flag"),
    [
        ("on_step_end", 1, "should_epoch_stop"),
        ("on_step_end", 1, "should_training_stop"),
        ("on_step_begin", 1, "should_training_stop"),
        ("on_substep_end", 1, "should_training_stop"),
        ("on_epoch_begin", 0, "should_training_stop"),
        ("on_step_end", 1, "should_save"),
        ("on_step_end", 1, "should_evaluate"),
        ("on_step_end", 1, "should_log"),
    ],
)
def test_callbacks_steer_the_loop(event, step, flag):
    case = Case(extras=lambda model: {"callbacks": [at(event, step, **{flag: True})]})
    if step == 0 and not stock.since("4.39"):
        case = case.but(gradient_accumulation_steps=1)  # stock divides by the number of updates made
    # Stock leaves the gradient of a window that it abandons on the model; we clear it.
    assert compare(case, ignore=["gradients"]).events[-1] == "on_train_end"


@pytest.mark.parametrize("name", ["reduce_lr_on_plateau", pytest.param("greedy", marks=needs("5.4", "GreedyLR"))])
def test_schedulers_that_follow_a_metric(name):
    options = {**BEST, "lr_scheduler_type": name, "save_strategy": "no", "load_best_model_at_end": False}
    outcome = compare(Case(options={**options, "num_train_epochs": 8}, extras=scored()))
    assert len(set(outcome.logged("learning_rate"))) > 1


@pytest.mark.parametrize("own_scheduler", [False, True])
def test_own_optimizer(own_scheduler):
    def extras(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        return {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2) if own_scheduler else None)}

    outcome = compare(Case(options=EVERYTHING, extras=extras))
    assert isinstance(outcome.trainer.optimizer.optimizer, torch.optim.SGD)


def test_bf16():
    outcome = compare(Case("seq2seq", {"bf16": True}))
    assert outcome.observed["weights"] != compare(Case("seq2seq")).observed["weights"]


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="a scaler on the CPU: from torch 2.3")
def test_fp16_scaler_skips_updates_that_overflow():
    def with_scaler(trainer):  # accelerate makes one for GPUs only
        trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-6)
        return trainer.train()

    options = {**EVERYTHING, "fp16": True, "optim": "adamw_torch", "logging_steps": 1, "num_train_epochs": 3}
    outcome = compare(Case(options=options, drive=with_scaler))
    finite = [math.isfinite(norm) for norm in outcome.logged("grad_norm")]
    assert not finite[0]
    assert outcome.trainer.lr_scheduler.last_epoch == sum(finite) > 0


def test_float64_loss():
    def widen(model):
        model.register_forward_hook(lambda module, args, output: {**output, "loss": output["loss"].double() / 3})
        return model

    assert compare(Case(wrap=widen)).output.training_loss > 0


@pytest.mark.parametrize("filtered", [True, False])
def test_loss_that_is_not_finite_with_stock_s_handling(filtered):
    def spoil_fifth_batch(model):
        calls = iter(range(100))
        model.register_forward_hook(lambda m, a, out: {"loss": out["loss"] + (math.inf if next(calls) == 4 else 0)})
        return model

    outcome = compare(
        Case(options={"logging_nan_inf_filter": filtered}, wrap=spoil_fifth_batch), looping(nonfinite="stock")
    )
    assert all(map(math.isfinite, outcome.logged("loss"))) == filtered


@needs("4.43", "a torch whose compiler works with current numpy and setuptools")
@pytest.mark.parametrize("task", ["plain", "causal", "classifier"])
def test_torch_compile(task):
    if task == "causal" and stock.between("4.46", "4.46.2"):
        pytest.skip("this release's Llama can't be compiled")

    def compile_afresh(trainer):
        torch._dynamo.reset()
        return trainer.train()

    options = {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 1}
    outcome = compare(Case(task, options, drive=compile_afresh))
    assert hasattr(outcome.trainer.model_wrapped, "_orig_mod")


def test_activation_checkpointing():
    assert compare(Case("causal", {"gradient_checkpointing": True})).trainer.model.is_gradient_checkpointing


@needs("4.35", "NEFTune")
def test_neftune():
    outcome = compare(Case("causal", {"neftune_noise_alpha": 5.0}))
    assert outcome.observed["weights"] != compare(Case("causal")).observed["weights"]


@pytest.mark.parametrize("task", ["causal", "classifier", "seq2seq"])
def test_label_smoothing(task):
    assert compare(Case(task, {"label_smoothing_factor": 0.1})).trainer.label_smoother is not None


@needs("4.46", "compute_loss_func")
def test_compute_loss_func():
    def loss(outputs, labels, num_items_in_batch=None):
        total = torch.nn.functional.cross_entropy(
            outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum"
        )
        return 2 * total / (labels[:, 1:].ne(-100).sum() if num_items_in_batch is None else num_items_in_batch)

    outcome = compare(Case("causal", extras=lambda model: {"compute_loss_func": loss}))
    assert outcome.output.training_loss > 1.5 * math.log(32)


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param(True, marks=needs("4.36", "token counts")),
        pytest.param("non_padding", marks=needs("4.57", "counts without padding")),
    ],
)
def test_token_counts(mode):
    outcome = compare(Case("causal", {**EVERYTHING, "include_num_input_tokens_seen": mode}))
    real = 2 * sum(len(row["input_ids"]) for row in outcome.trainer.train_dataset)
    seen = outcome.trainer.state.num_input_tokens_seen
    assert seen == real if mode == "non_padding" else seen > real


@pytest.mark.skipif("include_tokens_per_second" not in stock.OPTIONS, reason="include_tokens_per_second: 4.34 to 4.57")
@pytest.mark.parametrize("max_steps", [-1, 2])
def test_tokens_per_second(max_steps):
    def tokens_behind_the_rate(trainer):
        metrics = trainer.train().metrics
        samples = 2 * len(trainer.train_dataset) if max_steps < 0 else 1
        return round(samples * metrics["train_tokens_per_second"] / metrics["train_samples_per_second"], 1)

    options = {"include_tokens_per_second": True, "max_steps": max_steps}
    assert compare(Case("causal", options, drive=tokens_behind_the_rate)).output > 0


def test_auto_find_batch_size():
    def limit_memory(model):
        def check(module, args):
            if module.training and len(args[0]) > 4:
                raise RuntimeError("CUDA out of memory. (simulated)")

        model.layers.register_forward_pre_hook(check)
        return model

    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    assert compare(Case(options=options, wrap=limit_memory)).trainer._train_batch_size == 4


def from_model_init(model):
    return {"model": None, "model_init": lambda: TASKS["plain"].build(0.2)}


def test_model_init():
    assert compare(Case(extras=from_model_init)).output.global_step > 0


def test_hyperparameter_search():
    import optuna

    def search(trainer):
        best = trainer.hyperparameter_search(
            hp_space=lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1, log=True)},
            compute_objective=lambda metrics: metrics["eval_loss"],
            n_trials=5,
            backend="optuna",
            sampler=optuna.samplers.RandomSampler(seed=0),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
        )
        trainer.is_in_train = False  # stock leaves it set after a pruned trial
        return best.run_id, best.objective, best.hyperparameters

    options = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    outcome = compare(Case(options=options, extras=from_model_init, drive=search))
    assert outcome.events.count("on_train_begin") == 5
    assert any(name.startswith("out/run-0/checkpoint-") for name in outcome.observed["files"])


def test_second_train():
    outcome = compare(Case(options=EVERYTHING, drive=lambda trainer: [trainer.train(), trainer.train()]))
    assert outcome.events.count("on_step_end") == 2 * outcome.output[1].global_step


@pytest.mark.parametrize("options", [EVERYTHING, {**BEST, "metric_for_best_model": "loss"}], ids=["saving", "best"])
def test_lora(options):
    outcome = compare(Case("causal", {**options, "label_names": ["labels"]}, wrap=with_lora))
    assert any("adapter_model" in name for name in outcome.observed["files"])


def own_training_step(base):
    class Noisy(base):
        def training_step(self, model, inputs, *count):
            inputs["input_ids"] = inputs["input_ids"].clamp(max=int(torch.randint(20, 32, ())))
            return super().training_step(model, inputs, *count) * 2

    return Noisy


def own_backward(base):
    class Direct(base):
        def training_step(self, model, inputs, *count):
            loss = model.train()(**inputs)["loss"].square()
            self.accelerator.backward(loss)
            return loss.detach() / self.args.gradient_accumulation_steps

    return Direct


def own_compute_loss(base):
    class Penalised(base):
        def compute_loss(self, model, inputs, return_outputs=False, **count):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **count)
            loss = loss + outputs.logits.square().mean()
            return (loss, outputs) if return_outputs else loss

    return Penalised


def own_protocol(base):
    class Private(base):
        """Its two overrides talk to each other in a way of their own."""

        def training_step(self, model, inputs, *count):
            loss, *_ = self.compute_loss(model.train(), inputs, "three results")
            self.accelerator.backward(loss)
            return loss.detach()

        def compute_loss(self, model, inputs, form=None, return_outputs=False, **count):
            outputs = model(**inputs)
            return (outputs.loss * 2, outputs, None) if form == "three results" else (outputs.loss, outputs)

    return Private


def own_create_optimizer(base):
    class Rmsprop(base):
        def create_optimizer(self, *args):
            self.optimizer = torch.optim.RMSprop(self.model.parameters(), lr=1e-3)
            return self.optimizer

    return Rmsprop


def own_log(base):
    class Labelled(base):
        def log(self, logs, *start_time):
            super().log({**logs, "arguments": len(start_time)}, *start_time)

    return Labelled


@pytest.mark.parametrize(
    "subclass", [own_training_step, own_backward, own_compute_loss, own_protocol, own_create_optimizer, own_log]
)
def test_subclasses(subclass):
    # Under accumulation Trainer weights these three losses wrongly.
    steps = 1 if subclass in (own_backward, own_compute_loss, own_protocol) else 3
    case = Case("causal", EVERYTHING).but(gradient_accumulation_steps=steps)
    assert compare(case.but(subclass=subclass)).observed["log"] != compare(case).observed["log"]


def test_stock_methods_are_called_as_stock_calls_them():
    names = ["training_step", "compute_loss", "_prepare_inputs", "floating_point_ops", "evaluate", "_evaluate", "log"]
    names += ["_maybe_log_save_evaluate", "_save_checkpoint", "get_train_dataloader", "create_scheduler"]
    names += ["_clip_grad_norm", "_get_grad_norm", "_init_training_state", "_prepare_for_training"]

    def spying(base):
        def spy(name):
            def method(self, *args, **kwargs):
                self.calls.append((name, [type(value).__name__ for value in args], sorted(kwargs)))
                return getattr(base, name)(self, *args, **kwargs)

            return method

        methods = {name: spy(name) for name in names if hasattr(transformers.Trainer, name)}
        return type("Spying", (base,), {**methods, "calls": []})

    case = Case(options=EVERYTHING, subclass=spying, drive=lambda trainer: (trainer.train(), trainer.calls)[1])
    assert {"training_step", "_save_checkpoint"} <= {name for name, *_ in compare(case).output}


def test_seq2seq_trainer_with_generation():
    def arguments(model):
        options = {**DEFAULTS, **case.options, "predict_with_generate": True, "generation_max_length": 6}
        return {
            "args": stock.arguments(transformers.Seq2SeqTrainingArguments, **options),
            "compute_metrics": lambda result: {
                "tokens": float(result.predictions.sum()),
                "axes": result.predictions.ndim,
            },
            "eval_dataset": [{key: row[key] for key in ("input_ids", "labels")} for row in case.data()[:8]],
        }

    case = Case("seq2seq", {"eval_strategy": "epoch"}, subclass=partial(mixed, transformers.Seq2SeqTrainer)).healthy()
    assert compare(case.but(extras=arguments)).logged("eval_axes") == [2, 2]  # tokens, not logits


STRATEGIES = st.sampled_from(["no", "steps", "epoch"])
OPTIONS = st.fixed_dictionaries(
    {
        "per_device_train_batch_size": st.integers(2, 5),
        "gradient_accumulation_steps": st.integers(1, 4),
        "num_train_epochs": st.sampled_from([0.6, 1, 1.5, 2]),
        "max_steps": st.sampled_from([-1, -1, 1, 4, 7]),
        "optim": st.sampled_from(["sgd", "adamw_torch"]),
        "max_grad_norm": st.sampled_from([0.0, 0.1]),
        "warmup_steps": st.sampled_from([0, 2, 3]),
        "logging_strategy": STRATEGIES,
        "eval_strategy": STRATEGIES,
        "save_strategy": STRATEGIES,
        "logging_steps": st.integers(1, 3),
        "eval_steps": st.integers(1, 3),
        "save_steps": st.integers(2, 4),
        "save_total_limit": st.sampled_from([None, 2]),
        "disable_tqdm": st.booleans(),
    }
)


@settings(max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(task=st.sampled_from(sorted(TASKS)), options=OPTIONS, rows=st.integers(1, 23), stream=st.booleans())
def test_combinations(task, options, rows, stream):
    case = Case(task, options, rows=rows, stream=stream and options["max_steps"] > 0)
    assert compare(case).output.global_step > 0
