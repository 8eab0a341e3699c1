"""Read and write `config.yaml` and `launch.json`, with which a run can be resumed from its folder alone."""

from __future__ import annotations

import os
import platform
import re
import zlib
from collections.abc import Collection, Mapping
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from looptrainer._checkpoint import catalog, files, manifest, records
from looptrainer._utils import disk
from looptrainer._utils.errors import UsageError
from looptrainer.launch._secrets import is_secret, may_be_secret
from looptrainer.launch._tree import Tree, as_yaml, leaves

CONFIG, RECORD, FORMAT = "config.yaml", "launch.json", 2
_KINDS = {"launcher": str, "working_dir": str, "config_dir": str, "processes": int, "versions": dict, "withheld": list}
_RELEVANT_PACKAGES = ("torch", "transformers", "accelerate", "datasets", "tokenizers", "peft", "trl", "numpy")
# These keys can't change the result. The evaluation interval can, as starting a dataloader advances dropout's RNG.
_HARMLESS = re.compile(
    r"args\.(output_dir|logging_(steps|strategy|first_step|dir)|log_level|report_to(\.\d+)?|run_name|disable_tqdm)"
    r"|loop_options\.(max_seconds|background_save|eval_csv|sample_\w+(\.\d+)?)"
)
_SAVING = re.compile(r"args\.save_(steps|strategy|total_limit)")
_UNSET = "(unset)"


def versions() -> dict[str, str]:
    installed = {str(each.metadata["Name"]).lower(): each.version for each in reversed(list(distributions()))}
    return {"python": platform.python_version(), **dict(sorted(installed.items()))}


def read(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        above = f" Did you mean {folder.parent}?" if (folder.parent / RECORD).is_file() else ""
        raise UsageError(f"{folder} is not the folder of a launched run: it has no {RECORD}.{above}")
    record = records.read(folder / RECORD, FORMAT, _KINDS)
    return _from_format_1(record, folder) if record["format"] == 1 else record


def _from_format_1(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Upgrade a record of format 1, which has no steps and calls a run finished that `max_seconds` only paused."""
    step = catalog.last_step(folder)
    state = manifest.read_json(folder / f"checkpoint-{step}" / files.TRAINER_STATE) or {}
    steps = [state.get("global_step", 0), state.get("max_steps", 0)]
    paused = steps[0] < steps[1] and re.search(rb"max_seconds: (?!null)", (folder / CONFIG).read_bytes())
    return {**record, "environment": {}, "finished": steps if record.get("finished") and not paused else None}


def environment_digests(reads: Mapping[str, Collection[str]]) -> dict[str, int]:
    """A 16-bit digest of each variable that can change the result, by which a resume notices another value.

    A variable that may be a secret gets none, and so a token may be replaced.
    """
    matters = {name for key, names in reads.items() for name in names if not _HARMLESS.fullmatch(key)}
    secrets = {name for key, names in reads.items() for name in names if may_be_secret(key) or may_be_secret(name)}
    return {name: zlib.crc32(os.fsencode(os.environ[name])) >> 16 for name in sorted(matters - secrets)}


def has_work(folder: Path) -> bool:
    """Whether a launched run has saved a checkpoint or its model there."""
    return (folder / RECORD).exists() and (catalog.has_checkpoint(folder) or bool(read(folder).get("finished")))


def require_free(folder: Path) -> None:
    """Raise if a new run would overwrite something. A run that failed before it saved anything may be replaced."""
    ours = (folder / RECORD).exists()
    if catalog.has_checkpoint(folder) or has_work(folder):
        resume = f"Go on with --resume {folder}, or give" if ours else "Give"
        raise UsageError(f"{folder} has a run already. {resume} another args.output_dir.")
    found = (path for pattern in (CONFIG, "*config.json", "*.safetensors") for path in folder.glob(pattern))
    if not ours and (taken := next(found, None)):
        raise UsageError(f"{folder} has a {taken.name} that the run would overwrite. Give another args.output_dir.")


def write(folder: Path, config: Tree | None, record: dict[str, Any]) -> None:
    records.write(folder / RECORD, {**record, "format": FORMAT})
    if config is not None:
        disk.write_atomically(folder / CONFIG, as_yaml(config))


def changes(before: Tree, after: Tree, withheld: list[str]) -> list[str]:
    """Describe the differences between two configs that would change the run's result."""
    old, new = ({key: value for key, value in leaves(tree) if value not in ({}, [])} for tree in (before, after))
    free_saves = not (old.get("args.load_best_model_at_end") or new.get("args.load_best_model_at_end"))
    return [
        f"{key}: {old.get(key, _UNSET)} -> {new.get(key, _UNSET)}"
        for key in {**old, **new}
        if old.get(key, _UNSET) != new.get(key, _UNSET)
        and not (_HARMLESS.fullmatch(key) or (free_saves and _SAVING.fullmatch(key)))
        and not (is_secret(key) or key in withheld)
    ]


def differences(record: dict[str, Any], processes: int) -> list[str]:
    """Describe how the package versions and the number of processes differ from those that the run began with."""
    then, now = {**record["versions"], "processes": record["processes"]}, {**versions(), "processes": processes}
    names = (name for name in ("processes", *_RELEVANT_PACKAGES) if name in then and then[name] != now.get(name))
    return [f"{name} {then[name]} (now {now.get(name)})" for name in names]
