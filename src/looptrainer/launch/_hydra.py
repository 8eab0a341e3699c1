"""Compose with Hydra's public API, from files in any encoding, also inside a program that uses Hydra itself."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from looptrainer._utils.errors import UsageError
from looptrainer._utils.yaml_files import invalid, read_config

MOST_RUNS = 256
_SCHEME, _SUFFIXES = "looptrainer", (".yaml", ".yml")
_FOLDER: ContextVar[Path | None] = ContextVar("config folder", default=None)
_PACKAGE = re.compile(r"(?:\s*#\s*@.*\n)*?\s*#\s*@package +(\S+)")


class _Files(ConfigSource):
    """Hydra's own reader needs UTF-8 and `.yaml`, misses `@package` after a byte-order mark, and has no limits."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)

    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def _find(self, name: str) -> Path | None:
        stem = name.removesuffix(".yaml")
        return next(filter(Path.is_file, (Path(self.path, stem + suffix) for suffix in (*_SUFFIXES, ""))), None)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> Any:
        paths = sorted(Path(self.path, config_path).iterdir())
        groups = [each.name for each in paths if each.is_dir() and results_filter != ObjectType.CONFIG]
        return groups + [each.stem for each in paths if each.suffix in _SUFFIXES and results_filter != ObjectType.GROUP]

    def load_config(self, config_path: str) -> ConfigResult:
        if (path := self._find(config_path)) is None:
            raise ConfigLoadError(f"Config not found: {Path(self.path, config_path)}")
        text = read_config(path)
        try:
            config = OmegaConf.load(io.StringIO(text))
        except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
            raise invalid(path, error) from None
        package = _PACKAGE.match(text)
        return ConfigResult(self.provider, self.full_path(), config, {"package": package[1] if package else None})


class _FilesFirst(SearchPathPlugin):
    """It does nothing in any other use of Hydra."""

    def manipulate_search_path(self, search_path: Any) -> None:
        if (folder := _FOLDER.get()) is not None:
            search_path.prepend(_SCHEME, f"{_SCHEME}://{folder}")


@contextmanager
def _initialised(folder: Path) -> Iterator[None]:
    for plugin in (_Files, _FilesFirst):
        Plugins.instance().register(plugin)
    programs, token = GlobalHydra.instance().hydra, _FOLDER.set(folder)
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(
            str(folder), version_base=None if programs is None else str(hydra.version.getbase())
        ):
            yield
    finally:
        _FOLDER.reset(token)
        GlobalHydra.instance().clear()
        if programs is not None:
            GlobalHydra.instance().initialize(programs)


def load(path: Path, overrides: Sequence[str]) -> DictConfig:
    with _initialised(path.parent):
        return hydra.compose(path.name, list(overrides), return_hydra_config=True)


def choices(path: Path, overrides: Sequence[str]) -> list[tuple[str, list[str]] | None]:
    """For each override that sweeps, its key and its values."""
    found: list[tuple[str, list[str]] | None] = []
    with _initialised(path.parent):
        for each in OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(list(overrides)):
            if each.is_sweep_override() and not each.is_discrete_sweep():
                raise UsageError(f"{each.input_line} is not a list of values. Write them out, or use range().")
            values = itertools.islice(each.sweep_string_iterator(), MOST_RUNS + 1) if each.is_sweep_override() else None
            found.append(None if values is None else (each.get_key_element(), list(values)))
    return found
