"""`--multirun`: one run for each combination of the overrides' values, each in a folder of its own."""

from __future__ import annotations

import gc
import itertools
import math
import os
import re
import sys
import traceback
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.errors import HydraException

from looptrainer._checkpoint import catalog, manifest, records
from looptrainer._utils.distributed import is_first_process
from looptrainer._utils.errors import UsageError, printable
from looptrainer.launch import _hydra, _record
from looptrainer.launch._secrets import is_private
from looptrainer.launch._tree import leaves

RECORD, _FORMAT, _LONGEST_NAME = "sweep.json", 1, 100
_NOT_SCORES = re.compile(r"(runtime|per_second|preparation_time|^epoch)$")


@dataclass
class _Run:
    """`values` are those of the swept keys. `launcher` is `None` once the run is over."""

    values: dict[str, str]
    folder: Path
    launcher: Any
    failed: bool = False


def _folder_name(values: dict[str, str], shown: dict[str, str]) -> str:
    """It goes by the values and not by their order, so that more of them can be added to a sweep."""
    whole = ",".join(f"{key}={value}" for key, value in sorted(values.items()))
    name = re.sub(
        r"[^\w.,=+-]+", "_", ",".join(f"{key}={value}" for key, value in sorted(shown.items())), flags=re.ASCII
    )
    name = name[:_LONGEST_NAME].rstrip(".")
    return name if name == whole else f"{name}-{zlib.crc32(whole.encode()):08x}"


def _quoted(folder: Path) -> str:
    """For an override, in which a comma would sweep and `${` would interpolate."""
    return "'" + re.sub(r"(\\*)('|\$\{|\\$)", r"\1\1\\\2", str(folder)) + "'"


def _recorded(folder: Path) -> list[dict[str, Any]]:
    """The runs in the folder's record, but for those that have been deleted."""
    runs = records.read(folder / RECORD, _FORMAT, {"runs": list})["runs"] if (folder / RECORD).exists() else []
    return [each for each in runs if (folder / each["folder"]).exists()]


class Sweep:
    """Every run's config has been composed and checked by the time that a sweep exists."""

    def __init__(self, folder: Path, runs: list[_Run]) -> None:
        self.folder, self.runs, self._is_first = folder, runs, is_first_process()
        self.is_recorded = False  # Only the first process writes the record, once no run has been refused.

    @classmethod
    def of_config(cls, kind: Any, config: str, overrides: Sequence[str]) -> Sweep:
        try:
            choices = _hydra.choices(Path(config).expanduser().absolute(), overrides)
        except HydraException as error:
            raise UsageError(str(error).partition("\nConfig search path:")[0].strip()) from None
        swept = dict(filter(None, choices))
        if not swept or not 0 < math.prod(map(len, swept.values())) <= _hydra.MOST_RUNS:
            raise UsageError(
                f"A sweep has 1 to {_hydra.MOST_RUNS} runs. Give some values, as in optimizer.lr=1e-4,3e-4."
            )
        combinations = [
            dict(zip(swept, each, strict=True)) for each in dict.fromkeys(itertools.product(*swept.values()))
        ]

        def launcher(values: dict[str, str], *more: str) -> Any:
            own = (
                text if one is None else f"{one[0]}={values[one[0]]}"
                for text, one in zip(overrides, choices, strict=True)
            )
            return kind(config, [*own, *more])

        folders, runs = [launcher(values).output_dir for values in combinations], []
        is_named_by_config = len(set(folders)) == len(folders) > 1
        for values, folder in zip(combinations, folders, strict=True):
            plain = {key.lstrip("+"): value for key, value in values.items()}
            shown = {key: "withheld" if is_private(key, value) else value for key, value in plain.items()}
            own = folder if is_named_by_config else folder / _folder_name(plain, shown)
            runs.append(_Run(shown, own, launcher(values, f"args.output_dir={_quoted(own)}")))
        return cls(Path(os.path.commonpath([run.folder.parent for run in runs])), runs)

    @classmethod
    def of_folder(cls, kind: Any, folder: Path, overrides: Sequence[str], allow_changes: bool) -> Sweep:
        recorded, runs = _recorded(folder), []
        swept = dict.fromkeys(key for saved in recorded for key in saved["values"])
        for saved in recorded:
            launcher = kind.resume(own := folder / saved["folder"], overrides, allow_changes=allow_changes)
            # The table needs this run's value for a key that only another command has swept.
            values = {key: str(value) for key, value in leaves(launcher._run_config.storable.config)} | saved["values"]
            runs.append(_Run({key: values.get(key, "") for key in swept}, own, launcher))
        if not runs:
            raise UsageError(f"The runs of the sweep in {folder} are gone. Repeat its command to train them again.")
        return cls(folder, runs)

    def run(self) -> None:
        """A run that fails doesn't stop the others, unless there are several processes, which might not all know."""
        waiting = [run for run in self.runs if run.launcher._run_config.awaits_training()]
        if self._is_first:
            for run in waiting:
                run.launcher._run_config.reserve(int(os.environ.get("WORLD_SIZE", "1")))
            self._write_record()
        for run in waiting:
            environment = dict(os.environ)
            if self._is_first:
                print(printable(f"Run {self.runs.index(run) + 1} of {len(self.runs)}: {run.folder}"), file=sys.stderr)
            try:
                run.launcher.run(auto_resume=True)
            except Exception as error:
                if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                    raise
                run.failed = True
                print(
                    printable(str(error) if isinstance(error, UsageError) else traceback.format_exc()), file=sys.stderr
                )
            run.launcher = None
            _tidy_up(environment)

    def _write_record(self) -> None:
        """The runs of earlier commands in this folder stay, or a resume would leave them unfinished in silence."""
        own = [{"folder": run.folder.relative_to(self.folder).as_posix(), "values": run.values} for run in self.runs]
        runs = {each["folder"]: each for each in (*_recorded(self.folder), *own)}
        records.write(self.folder / RECORD, {"format": _FORMAT, "runs": list(runs.values())})
        self.is_recorded = True

    def table(self) -> str:
        rows = [
            {**run.values, **_results(run), "folder": str(run.folder.relative_to(self.folder))} for run in self.runs
        ]
        digests = [_record_of(run).get("data") for run in self.runs]
        if len(set(filter(None, digests))) > 1:  # Such runs' losses can't simply be compared.
            rows = [{**row, "data_digest": (digest or "")[:6]} for row, digest in zip(rows, digests, strict=True)]
        names = [*dict.fromkeys(name for row in rows for name in row if name != "folder"), "folder"]
        lines = [names, *([row.get(name, "") for name in names] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return printable("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))

    @property
    def is_finished(self) -> bool:
        return all(_results(run)["state"] == "finished" for run in self.runs)


def _tidy_up(environment: dict[str, str]) -> None:
    """The next run must not log to this one's W&B run, or find this one's precision in the environment."""
    if getattr(sys.modules.get("wandb"), "run", None) is not None:
        sys.modules["wandb"].finish()
    for name in os.environ.keys() - environment.keys():
        if name.startswith(("ACCELERATE_", "FSDP_")):
            del os.environ[name]
    gc.collect()


def _record_of(run: _Run) -> dict[str, Any]:
    return _record.read(run.folder) if (run.folder / _record.RECORD).exists() else {}


def _results(run: _Run) -> dict[str, str]:
    record = _record_of(run)
    step = catalog.last_step(run.folder)
    if run.failed or not record.get("finished"):
        return {"state": "failed" if run.failed else "stopped" if step else "waiting", "steps": str(step or "")}
    scores = {"train_loss": record.get("train_loss"), **(manifest.read_json(run.folder / "eval_results.json") or {})}
    shown = {name: f"{x:.4g}" for name, x in scores.items() if type(x) in (int, float) and not _NOT_SCORES.search(name)}
    return {"state": "finished", "steps": str(record["finished"][0]), **shown}
