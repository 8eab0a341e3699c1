"""Composing a config, and refusing a wrong one before anything is loaded."""

import codecs
from pathlib import Path

import hydra
import pytest

from looptrainer.launch import Launcher
from tests.harness.configs import LOADED, dumped, launched, part, refusal, write


def with_groups():
    text = Path(write("conf/base.yaml")).read_text()
    Path("conf/main.yaml").write_text("defaults: [base, optimizer: sgd, _self_]\nrate: 0.5\nargs: {seed: 7}\n")
    Path("conf/optimizer").mkdir()
    Path("conf/optimizer/sgd.yaml").write_text("_target_: torch.optim.SGD\nlr: ${rate}\n")
    Path("conf/optimizer/adam.yaml").write_text("_target_: torch.optim.Adam\nlr: ${rate}\nbetas: [0.8, 0.9]\n")
    Path("conf/base.yaml").write_text(text.replace("  learning_rate: 0.1\n", ""))
    return "conf/main.yaml"


def test_groups_defaults_and_overrides():
    path = with_groups()
    assert dumped(path)["optimizer"] == {"_target_": "torch.optim.SGD", "lr": 0.5}
    found = dumped(path, "optimizer=adam", "rate=1e-4", "+args.max_steps=3", "~callbacks.fuse")
    assert found["optimizer"] == {"_target_": "torch.optim.Adam", "lr": 1e-4, "betas": [0.8, 0.9]}
    assert (found["args"]["seed"], found["args"]["max_steps"], list(found["callbacks"])) == (7, 3, ["rates"])
    assert "sgd" in refusal(path, "optimizer=sdg")


def test_a_dump_trains_nothing_and_is_a_config():
    LOADED.clear()
    text = Launcher(with_groups(), ["+args.run_name='\\${literal}'"]).dump_config()
    Path("again.yaml").write_text(text)
    assert Launcher("again.yaml").dump_config() == text
    assert Launcher("again.yaml").config["args"]["run_name"] == "${literal}"
    assert not LOADED
    assert not Path("out").exists()


SAVED = {
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(form):
    text = Path(write()).read_text().replace("learning_rate: 0.1", "learning_rate: 1e-4")
    Path("extra").mkdir()
    Path("extra/name.yaml").write_bytes(SAVED[form]("# @package args\nrun_name: café\nsave_strategy: no\n"))
    Path("saved.yml").write_bytes(SAVED[form](text))
    args = dumped("saved.yml", "+extra=name")["args"]
    assert (args["learning_rate"], args["run_name"], args["save_strategy"]) == (1e-4, "café", "no")


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"optimiser": part("torch.optim.SGD")}, ["optimiser", "Did you mean 'optimizer'"]),
        ({"args": {"learning_rat": 1.0}}, ["args.learning_rat", "Did you mean 'learning_rate'"]),
        ({"args": {"learning_rate": "0,001"}}, ["args.learning_rate must be a number"]),
        ({"args": {"max_steps": 2.5}}, ["args.max_steps must be a whole number"]),
        ({"args": {"dataloader_drop_last": "false"}}, ["args.dataloader_drop_last must be true or false"]),
        ({"args": {"lr_scheduler_type": "cosin"}}, ["cosin", "cosine"]),
        ({"args": {"output_dir": None}}, ["no args.output_dir"]),
        ({"args": {"seed": "???"}}, ["args.seed=VALUE"]),
        ({"args": {"seed": "${args.logging_step}"}}, ["args.seed", "Did you mean 'args.logging_steps'"]),
        ({"loop_options": {"unpadd": True}}, ["loop_options.unpadd", "Did you mean 'unpad'"]),
        ({"loop_options": {"epoch_length": 0}}, ["loop_options.epoch_length must be"]),
        ({"optimizer": part("torch.optim.AdamV")}, ["optimizer._target_", "Did you mean 'torch.optim.Adam"]),
        ({"optimizer": part("troch.optim.SGD")}, ["Did you mean 'torch.optim.SGD'"]),
        ({"optimizer": part("torch.optim.SGD", momentun=0.9)}, ["optimizer.momentun", "Did you mean 'momentum'"]),
        ({"optimizer": part("torch.optim.SGD", momentum="high")}, ["optimizer.momentum must be a number"]),
        ({"optimizer": part("torch.optim.SGD", lr=0.5)}, ["args.learning_rate would have no effect"]),
        ({"optimizer": {"target": "torch.optim.SGD"}}, ["optimizer has no _target_", "optimizer.target"]),
        ({"optimizer": "adamw"}, ["optimizer must be a dict"]),
        ({"scheduler": part("torch.optim.lr_scheduler.StepLR")}, ["scheduler lacks step_size"]),
        ({"data_collator": part("tests.harness.tasks.collate")}, ["_partial_: true"]),
        ({"callbacks": [part("transformers.EarlyStoppingCallback", patience=2)]}, ["callbacks.0.patience"]),
        ({"train_dataset": part("rows", seed="${built:tokeniser}")}, ["train_dataset.seed", "is not one of"]),
        ({"train_dataset": None}, ["no train_dataset or train_dataloader"]),
        ({"trainer": part("torch.nn.Linear")}, ["subclass of transformers.Trainer"]),
        ({"trainer": {"compute_metric": 1}}, ["trainer.compute_metric", "Did you mean 'compute_metrics'"]),
        ({"trainer": {"model": part("model")}}, ["trainer.model belongs at the top"]),
    ],
)
def test_a_wrong_config_is_refused_by_name(parts, words):
    said = refusal(write(**parts))
    assert [word for word in words if word not in said] == [], said
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["config.yaml", "args.learning_rat=1"], "Did you mean 'args.learning_rate'"),
        (["config.yaml", "args.seed=1"], "+args.seed=1"),
        (["config.yaml", "args.learning_rate"], "EQUAL"),
        (["config.yaml", "args.learning_rate=1,2"], "args.learning_rate=1,2"),
        (["confg.yaml"], "Did you mean 'config.yaml'"),
        (["--resume", "."], "no launch.json"),
        ([], "Give a config file"),
    ],
)
def test_a_wrong_command_is_refused(arguments, message):
    write()
    assert message in refusal(*arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("args:\n\tseed: 1\n", "line 2"),
        ("args: {seed: 1}\nargs: {seed: 2}\n", "duplicate key args"),
        ("- a\n- b\n", "bad.yaml"),
        ("", "no model"),
        ("model: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
    ],
)
def test_a_file_that_is_no_config(text, message):
    Path("bad.yaml").write_text(text)
    assert message in refusal("bad.yaml")


def test_a_module_beside_the_config_is_found():
    path = write("conf/config.yaml", train_dataset=part("beside_the_config.rows"))
    Path("conf/beside_the_config.py").write_text("from tests.harness.configs import rows\n")
    assert launched(path).state.global_step == 9


def test_inside_a_program_that_uses_hydra():
    with hydra.initialize_config_dir(str(Path.cwd()), version_base=None):
        assert Launcher(write()).config["args"]["logging_steps"] == 1
        assert hydra.compose("config").args.logging_steps == 1
