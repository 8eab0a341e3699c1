"""Write an example of each stored format, for `tests/formats/`, with whichever looptrainer is importable.

PYTHONPATH=CHECKOUT/src python -m tests.harness.stored FOLDER

Each example is named for the version of its format. Copy over those that are new, and never replace one.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from looptrainer import LoopTrainer
from looptrainer._utils import codec
from tests.harness.architectures import padded, rows_for, tiny
from tests.harness.case import Case, isolated, looping
from tests.harness.oracle import flat
from tests.harness.runs import SAVING, crashed, given
from tests.harness.sessions import fed, opened

# Step 4 is inside an epoch, and on the second pass over the data.
CHECKPOINT = SAVING.but(rows=12, save_steps=4, optim="sgd", num_train_epochs=2)
Endless = looping(epoch_length=5)
SESSION = Case("plain").but(optim="adamw_torch")


def experts():
    """A run whose weights are saved under other names than the model has for them."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_local_experts": 2}
    case = SAVING.but(optim="sgd", max_steps=4, wrap=lambda _: tiny("mixtral", **sizes, use_cache=False))
    return given(case, train_dataset=lambda: rows_for("causal"), data_collator=lambda: padded("right"))


def _version(path):
    return json.loads(Path(path).read_text())["format"]


def checkpoints():
    crashed(CHECKPOINT, 4, Endless)
    version = _version("out/checkpoint-4/looptrainer_manifest.json")
    os.rename("out", f"checkpoints-manifest-{version}")
    crashed(experts(), 2, LoopTrainer)
    os.rename("out", f"experts-manifest-{version}")


def state():
    from tests.test_checkpoint import STATE

    codec.write(Path(f"state-{codec.FORMAT}.safetensors"), {"registered": STATE})


def session():
    rows = SESSION.data()
    with isolated():
        running = fed(opened(SESSION), [rows[:8]])
        running.forward_backward(rows[8:14])
        running.save_state("state")
        running.optim_step()
    codec.write(Path("state/after.safetensors"), {"weights": flat(running.model)})
    header = codec.read(Path("state/looptrainer_session.safetensors"), "session", torch.device("cpu"))
    os.rename("state", f"session-{header['format']}")


def job():
    from looptrainer.finetune import FinetuneConfig
    from tests.harness import jobs

    jobs.save_language_model("model", hidden_size=8, intermediate_size=8, tie_word_embeddings=True)
    config = FinetuneConfig(model="model", data=jobs.jsonl(jobs.sums(8)), output_dir="out", max_steps=4, lora_rank=2)
    jobs.finished(config, jobs.stop_at(2))
    Path("out/loss.png").unlink(missing_ok=True)
    _gather(f"finetune-{_version('out/finetune.json')}", "model", "out", "rows.jsonl")


def launch():
    from tests.harness import configs

    optimizer = configs.part("torch.optim.SGD", momentum=0.9)
    scheduler = configs.part("torch.optim.lr_scheduler.CosineAnnealingLR")
    path = configs.write(args={"save_total_limit": 1}, optimizer=optimizer, scheduler=scheduler, warmup={"epochs": 1})
    save_file(configs.launched(path, "args.output_dir=whole").model.state_dict(), "after.safetensors")
    configs.crashed(path, 5)
    _without_this_machine(Path("out/launch.json"))
    _gather(f"launch-{_version('out/launch.json')}", "out", "after.safetensors")
    shutil.rmtree("whole")
    os.remove(path)


def sweep():
    """It is interrupted as its first run begins."""
    from tests.harness import configs

    path = configs.write()
    whole = configs.launched(path, "+args.seed=2", "args.output_dir=whole")
    save_file(whole.model.state_dict(), "after.safetensors")
    with mock.patch.object(configs.Fuse, "on_step_begin", side_effect=KeyboardInterrupt):
        configs.command(path, "--multirun", "+args.seed=1,2")
    for record in Path("out").glob("*/launch.json"):
        _without_this_machine(record)
        config = record.with_name("config.yaml")
        config.write_text(config.read_text().replace(os.getcwd(), "/gone"))
    _gather(f"sweep-{_version('out/sweep.json')}", "out", "after.safetensors")
    shutil.rmtree("whole")
    os.remove(path)


def _without_this_machine(path):
    record = json.loads(path.read_text())
    versions = {name: record["versions"][name] for name in ("python", "accelerate", "torch", "transformers")}
    record |= {"working_dir": "/gone", "config_dir": "/gone", "versions": versions}
    path.write_text(json.dumps(record, indent=2) + "\n")


def _gather(folder, *names):
    os.mkdir(folder)
    for name in names:
        shutil.move(name, folder)


if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    for write in (checkpoints, state, session, job, launch, sweep):
        write()
