"""`looptrainer export`."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub

from looptrainer._utils import disk
from looptrainer._utils.errors import UsageError, printable
from looptrainer.finetune import _card, _export
from looptrainer.finetune._layout import CHAT_SETTINGS
from looptrainer.finetune._trained.model import TrainedModel

_MODEL_FILES = re.compile(rf"(adapter_)?(config\.json|model(-[\d\w-]+)?\.safetensors(\.index\.json)?)|{CHAT_SETTINGS}")


def write(trained: TrainedModel, as_adapter: bool, folder: Path) -> None:
    """Make `folder`, with the model, the tokenizer and the card, and nothing else of the run."""
    (_export.save_adapter if as_adapter else _export.save_whole)(trained.load(for_export=True), trained.source, folder)
    if trained.run is not None:
        card = _card.text(trained.record, as_adapter, trained.step, trained.losses)
    else:
        card = _card.text({"settings": {"method": "lora" if trained.source.adapter else "full"}}, as_adapter, None, {})
    (folder / "README.md").write_text(card, encoding="utf-8")
    if settings := trained.chat_settings(as_adapter):
        (folder / CHAT_SETTINGS).write_text(json.dumps(settings, indent=2))


@contextmanager
def _hub_errors(consequence: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # The Hub's client has changed its HTTP library, and the errors with it.
        raise UsageError(f"The Hub can't be written to: {error!s:.300}\n{consequence}") from error


def _repository(api: huggingface_hub.HfApi, name: str, is_public: bool) -> str:
    """Make it, or check the one that is there. That comes first, as it also shows whether the login is good."""
    with _hub_errors("Check the name, and log in with `hf auth login` or set HF_TOKEN. Nothing was written."):
        whole_name: str = api.create_repo(name, private=not is_public, exist_ok=True).repo_id
        if not is_public and not api.model_info(whole_name).private:
            raise UsageError(f"{whole_name} exists and is public. Give --public to upload to it, or another name.")
    return whole_name


def _upload(api: huggingface_hub.HfApi, name: str, folder: Path) -> None:
    contents: dict[str, Path | bytes] = {each: folder / each for each in disk.files_in(folder)}
    if "adapter_config.json" in contents:  # It names its base model, which may be a path on this machine.
        config = json.loads((folder / "adapter_config.json").read_bytes())
        config["base_model_name_or_path"] = _card.public_name(config["base_model_name_or_path"])[0]
        contents["adapter_config.json"] = json.dumps(config, indent=2).encode()
    with _hub_errors(f"The model is in {folder}. To try again, delete that and repeat the command."):
        # An earlier model's files would be loaded in place of this one's. The repository's history keeps them.
        earlier = {each.rfilename for each in api.model_info(name).siblings or ()} - contents.keys()
        operations: list[Any] = [huggingface_hub.CommitOperationDelete(x) for x in earlier if _MODEL_FILES.fullmatch(x)]
        operations += [huggingface_hub.CommitOperationAdd(each, source) for each, source in contents.items()]
        api.create_commit(name, operations, commit_message="Upload a fine-tuned model")


def _usual_folder(trained: TrainedModel, options: argparse.Namespace) -> Path:
    """It is beside the run's folder, as in `out-merged` or `out-checkpoint-5-adapter`."""
    given = Path(options.folder).expanduser().resolve()
    home = trained.run.resolve() if trained.run else given
    name = home.name if given == home else f"{home.name}-{given.name}"
    return home.with_name(f"{name}-{'adapter' if options.adapter else 'merged'}")


def run(trained: TrainedModel, options: argparse.Namespace) -> int:
    if options.adapter and trained.source.adapter is None:
        raise UsageError(f"{options.folder} holds a whole model, and no adapter. Leave out --adapter.")
    if options.public and not options.push:
        raise UsageError("--public is for an upload. Give --push USER/NAME too.")
    target = Path(options.output_dir or _usual_folder(trained, options)).expanduser().absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} exists and is not an empty folder. Name a new one with --output-dir.")
    api = huggingface_hub.HfApi()
    repository = options.push and _repository(api, options.push, options.public)
    try:
        with disk.staged_folder(target) as staged:
            write(trained, options.adapter, staged)
    except OSError as error:
        raise UsageError(f"{target} can't be written ({error}). Name another folder with --output-dir.") from error
    print(printable(f"The {'adapter' if options.adapter else 'model'} is in {target}"))
    if repository:
        _upload(api, repository, target)
        print(printable(f"Uploaded {', '.join(disk.files_in(target))} to {repository}"))
    return 0
