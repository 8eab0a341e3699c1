"""What a config builds is what a script would."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from looptrainer import LoopTrainer
from looptrainer.launch import Launcher
from tests.harness import configs, oracle
from tests.harness.case import isolated
from tests.harness.configs import BASE, launched, part, write
from tests.harness.oracle import flat
from tests.harness.ranks import on_ranks
from tests.harness.tasks import TASKS, collate

SGD = {"optimizer": part("torch.optim.SGD"), "args": {"lr_scheduler_type": "constant", "max_grad_norm": 0.0}}


def loader(**keys):
    usual = {"dataset": part("rows"), "batch_size": 4, "collate_fn": BASE["data_collator"]}
    return part("torch.utils.data.DataLoader", **usual | keys)


def fresh(task="plain", dropout=0.0):
    transformers.set_seed(42)
    return configs.model(task, dropout)


def by_hand(task, loss, rows=26, ranks=1):
    """Plain SGD on the rows in order. A window is one batch."""
    model, batches = fresh(task).train(), oracle.chunks(configs.rows(task, rows), 4)
    for window in oracle.chunks(batches, 3 * ranks) * 3:
        value = loss(model, collate([row for batch in window for row in batch]))
        oracle.descend(list(model.parameters()), oracle.gradients_of(value, list(model.parameters())))
    return flat(model)


def test_gives_the_weights_of_the_same_script():
    trainer = launched(write(optimizer=part("torch.optim.SGD", momentum=0.9)))
    with isolated():
        model = fresh(dropout=0.2)
        args = transformers.TrainingArguments(**{**BASE["args"], "output_dir": "script", "use_cpu": True})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        LoopTrainer(model, args, collate, configs.rows(), optimizers=(optimizer, None)).train()
    assert torch.equal(flat(trainer.model), flat(model))
    assert not torch.equal(flat(model), flat(fresh()))


@pytest.mark.parametrize("ranks", [1, 2])
def test_ready_dataloaders_are_divided_among_the_processes(ranks):
    loaders = {"train_dataloader": loader(dataset=part("rows", count=32)), "eval_dataloader": loader(batch_size=2)}
    path = write(model=part("model", dropout=0.0), train_dataset=None, **loaders, **SGD)
    for weights in on_ranks(ranks, lambda rank: flat(launched(path).model)):
        torch.testing.assert_close(weights, by_hand("plain", oracle.model_loss, 32, ranks))
    model = fresh()
    torch.nn.utils.vector_to_parameters(weights, model.parameters())
    found = json.loads(Path("out/eval_results.json").read_text())["eval_loss"]
    assert found == pytest.approx(model(**collate(configs.rows()))["loss"].item())


@pytest.mark.parametrize(
    ("node", "message"), [(loader(batch_size=3), "batch_size would have no effect"), (part("rows"), "a DataLoader")]
)
def test_a_dataloader_is_checked(node, message):
    assert message in configs.refusal(write(train_dataset=None, train_dataloader=node))


def test_a_loss_function_trains_and_logs_its_metrics():
    loss_fn = part("absolute_error", scale=0.5, _partial_=True)
    path = write(
        model=part("model", dropout=0.0), train_dataset=None, train_dataloader=loader(), loss_fn=loss_fn, **SGD
    )
    trainer = launched(path)
    expected = by_hand("plain", lambda model, batch: configs.absolute_error(model, batch, 0.5)[0])
    torch.testing.assert_close(flat(trainer.model), expected)
    assert trainer.state.log_history[0]["worst"] > 0


def smoothed(model, batch):
    logits, labels = model(**batch)["logits"], batch["labels"]
    if logits.ndim == 3:
        logits, labels = logits[:, :-1].transpose(1, 2), labels[:, 1:]
    return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.3)


@pytest.mark.parametrize("unpad", [False, True])
@pytest.mark.parametrize("task", ["causal", "classifier"])
def test_a_loss_module_gets_the_logits_and_their_labels(task, unpad):
    path = write(
        model=part("model", task=task, dropout=0.0),
        train_dataset=None,
        train_dataloader=loader(dataset=part("rows", task=task)),
        loss_fn=part("torch.nn.CrossEntropyLoss", label_smoothing=0.3),
        loop_options={"unpad": unpad},
        **SGD,
    )
    expected = by_hand(task, smoothed)
    torch.testing.assert_close(flat(launched(path).model), expected, atol=1e-5, rtol=1e-4)


def test_a_loss_module_s_class_weights_follow_the_logits():
    weight = part("torch.tensor", data=[1.0, 2.0, 3.0], dtype=part("hydra.utils.get_object", path="torch.float64"))
    parts = {"model": part("model", task="classifier"), "train_dataset": part("rows", task="classifier")}
    trainer = launched(write(loss_fn=part("torch.nn.CrossEntropyLoss", weight=weight), **parts))
    assert trainer.state.global_step == 9


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_loss_module_must_take_the_mean(reduction):
    assert "loss_fn.reduction" in configs.refusal(write(loss_fn=part("torch.nn.MSELoss", reduction=reduction)))


def test_a_loss_with_parameters_of_its_own_is_refused():
    assert "no optimizer would train" in configs.refusal(write(loss_fn=part("torch.nn.PReLU")))


class Frozen(LoopTrainer):
    def __init__(self, *args, after: int, **kwargs):
        super().__init__(*args, **kwargs)
        self.after = after

    def optimizer_step(self, run, window):
        return super().optimizer_step(run, window) if self.state.global_step < self.after else False


def test_a_subclass_gets_its_own_keys():
    frozen = launched(write(trainer=part(f"{__name__}.Frozen", after=2), **SGD))
    short = launched(write(**SGD), "+args.max_steps=2", "args.output_dir=short")
    assert frozen.state.global_step == 9
    assert torch.equal(flat(frozen.model), flat(short.model))


def test_a_misspelt_key_behind_kwargs_is_named_when_the_part_is_built():
    path = write(trainer=part(f"{__name__}.Frozen", after=2, compute_metric=1))
    status, _, errors = configs.command(path)
    assert status == 2
    assert f"compute_metric is not a key of {__name__}.Frozen. Did you mean 'compute_metrics'?" in errors


class ReadsItsKeywords(torch.optim.SGD):
    def __init__(self, model=None, **keywords):
        momentum = {"high": 0.9}[keywords.pop("momentum")]
        super().__init__(model.parameters(), momentum=momentum * keywords.pop("factor"), **keywords)


def test_a_target_may_read_its_kwargs_in_its_own_way():
    trainer = launched(write(optimizer=part(f"{__name__}.ReadsItsKeywords", momentum="high", factor=0.5)))
    assert trainer.optimizer.param_groups[0]["momentum"] == 0.45


def test_a_trainer_subclass_is_put_on_the_loop_with_its_own_arguments():
    parts = {"model": part("model", task="seq2seq"), "train_dataset": part("rows", task="seq2seq")}
    trainer = launched(write(args={"generation_num_beams": 2}, trainer=part("transformers.Seq2SeqTrainer"), **parts))
    assert isinstance(trainer, LoopTrainer)
    assert isinstance(trainer, transformers.Seq2SeqTrainer)
    assert trainer.args.generation_num_beams == 2


def test_trl_with_an_adapter_and_the_unpadded_path():
    trl = pytest.importorskip("trl", minversion="0.26")
    texts = [" ".join(f"w{2 + (row * index) % 29}" for index in range(3 + row % 5)) for row in range(26)]
    parts = {
        "model": part("model", task="causal"),
        "adapter": part("peft.LoraConfig", r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"),
        "tokenizer": part("tests.harness.tasks.word_tokenizer"),
        "train_dataset": part("datasets.Dataset.from_dict", mapping={"text": texts}),
        "data_collator": None,
        "trainer": part("trl.SFTTrainer"),
        "loop_options": {"unpad": True},
    }
    trainer = launched(write(args={"max_length": 6, "bf16": False, "remove_unused_columns": None}, **parts))
    assert (type(trainer.args), trainer.loop_options.unpad) == (trl.SFTConfig, True)
    assert trainer.state.log_history[-2]["loss"] < trainer.state.log_history[0]["loss"]
    assert {"adapter_model.safetensors", "tokenizer.json"} <= {path.name for path in Path("out").iterdir()}


def test_several_evaluation_sets_and_metrics():
    sets = {"near": part("rows", count=5), "far": part("rows", count=7, seed=3)}
    launched(write(eval_dataset=sets, compute_metrics=part(f"{__name__}.counted", _partial_=True)))
    found = json.loads(Path("out/eval_results.json").read_text())
    assert (found["eval_near_rows"], found["eval_far_rows"]) == (5, 7)


def counted(prediction):
    return {"rows": len(prediction.predictions)}


def test_a_part_is_built_once_and_handed_on_as_it_is():
    launcher = Launcher(write(model=part("model", rows="${built:train_dataset}", seed="${built:args.seed}")))
    with isolated():
        launcher.built("model")
        assert configs.LOADED[-1]["rows"] is launcher.built("train_dataset")
    assert configs.LOADED[-1]["seed"] == 42


def test_parts_that_need_each_other_are_refused():
    path = write(model=part("model", rows="${built:train_dataset}"), train_dataset=part("rows", seed="${built:model}"))
    assert "train_dataset needs model needs train_dataset" in configs.refusal(path)


def test_a_part_s_own_error_keeps_its_type():
    with pytest.raises(KeyError, match="nonsense"):
        launched(write(model=part("model", task="nonsense")))


class Mine(Launcher):
    resolvers = {"twice": lambda value: 2 * value}  # noqa: RUF012
    extra_keys = ("width",)

    def build_model(self):
        return TASKS["plain"].model(0.0, seed=self.config["width"])

    def build_optimizer(self, model):
        return torch.optim.Adagrad(model.parameters())


def test_a_subclass_has_stages_keys_and_resolvers_of_its_own():
    path = write(model=None, width=3, args={"max_steps": "${twice:2}"})
    configs.crashed(path, 3, kind=Mine)
    assert "Resume it with that class" in configs.refusal("--resume", "out")
    trainer = configs.resumed("out", kind=Mine)
    assert trainer.state.global_step == 4
    assert isinstance(trainer.optimizer.optimizer, torch.optim.Adagrad)
    assert "Unsupported interpolation type twice" in configs.refusal(write(args={"max_steps": "${twice:2}"}))


def test_a_subclass_s_own_command(capsys):
    with isolated():
        assert Mine.main([write(model=None, width=3), "--dump-config", "width=5"]) == 0
    assert "width: 5" in capsys.readouterr().out
