"""Turn YAML files and overrides into a resolved config. Hydra composes, and OmegaConf interpolates."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from looptrainer import compat
from looptrainer._utils.errors import UsageError, nearest
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.text import opened
from looptrainer.launch._tree import Tree, children, leaves, mapped

Resolvers = Mapping[str, Callable[..., Any]]
_ENV = re.compile(r"\boc\.env(?=\s*:)")


class _FileSource(FileConfigSource):
    """Reads config files. Hydra's reader needs UTF-8 and `.yaml`, and misses `@package` after a byte-order mark."""

    @staticmethod
    def scheme() -> str:
        return "looptrainer"

    def _find(self, name: str) -> Path | None:
        stem = name.removesuffix(".yaml")
        paths = (Path(self.path, each) for each in (f"{stem}.yaml", f"{stem}.yml", stem))
        return next(filter(Path.is_file, paths), None)

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        if (path := self._find(config_path)) is None:
            raise ConfigLoadError(f"Config not found: {Path(self.path, config_path)}")
        try:
            with opened(path, None, OnceLogger(enabled=False)) as file:
                text = file.read()
            config = OmegaConf.load(io.StringIO(text))
        except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError) as error:
            raise UsageError(f"{path} is not valid YAML: {error}".replace('in "<file>", ', "at ")) from None
        return ConfigResult(self.provider, self.full_path(), config, self._get_header_dict(text))


def _load(path: Path, overrides: Sequence[str]) -> DictConfig:
    """Compose the config. `hydra.compose` can't be used, as it fails in a program that has initialised Hydra."""
    setup_globals()
    Plugins.instance().register(_FileSource)
    loader = ConfigLoaderImpl(create_config_search_path(f"{_FileSource.scheme()}://{path.parent}"))
    return loader.load_configuration(path.name, list(overrides), RunMode.RUN)


def _composed(path: Path, overrides: Sequence[str]) -> DictConfig:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.{nearest(path.name, (each.name for each in path.parent.glob('*')))}")
    try:
        return _load(path, overrides)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        if isinstance(error, UsageError):
            raise
        message = str(error).partition("\nConfig search path:")[0].strip()
        if found := re.match(r"Could not (?:override|delete from config\.) '([^']+)'", message):
            with suppress(HydraException):
                known = _unresolved(_load(path, []))
                message += "\n" + nearest(found[1], (key for key, _ in leaves(known) if key[:6] != "hydra.")).strip()
        raise UsageError(f"{path.name}: {message.strip()}") from None


def _unresolved(config: DictConfig) -> Tree:
    return cast("Tree", OmegaConf.to_container(config))


def _deferred(name: str, path: str) -> str:
    return f"${{{name}:{path}}}"


@contextmanager
def _registered(resolvers: Resolvers) -> Iterator[None]:
    """Register resolvers for the block only, as OmegaConf's registry is global."""
    new = [name for name in resolvers if not OmegaConf.has_resolver(name)]
    try:
        for name, resolver in resolvers.items():
            OmegaConf.register_new_resolver(name, resolver, replace=True)
        yield
    finally:
        for name in new:
            OmegaConf.clear_resolver(name)


def _environment_reads(written: Tree) -> dict[str, set[str]]:
    """Resolve each value again and note the variables that it reads, whether directly or through other keys."""
    noted: set[str] = set()
    reads: dict[str, set[str]] = {}

    def noting(name: str, *default: Any) -> Any:
        noted.update({name} & os.environ.keys())
        return oc.env(name, *default)

    def visit(node: Any, config: Any, key: str) -> None:
        for index, (name, child) in zip(
            node if isinstance(node, dict) else range(len(node)), children(node, key), strict=True
        ):
            if isinstance(child, (dict, list)):
                visit(child, config[index], name)
            elif isinstance(child, str) and "${" in child:
                noted.clear()
                if OmegaConf.is_config(value := config[index]):
                    OmegaConf.to_container(value, resolve=True)
                reads[name] = set(noted)

    traced = mapped(written, lambda _, value: _ENV.sub("looptrainer.env", value) if isinstance(value, str) else value)
    if traced != written:
        with _registered({"looptrainer.env": noting}):
            visit(written, OmegaConf.create(traced), "")
    return {key: names for key, names in reads.items() if names}


@dataclass(frozen=True)
class Composed:
    """A config as it was written, and resolved. `${built:...}` and `${plan:...}` are left for later.

    Attributes:
        reads: The environment variables behind each dotted key that has any.
    """

    written: Tree
    resolved: Tree
    reads: dict[str, set[str]]


def compose(path: Path, overrides: Sequence[str], resolvers: Resolvers) -> Composed:
    """Compose and resolve the config at `path`. Any mistake in it raises `UsageError`."""
    config = _composed(path, overrides)
    hydra, later = HydraConfig.instance(), {name: partial(_deferred, name) for name in ("built", "plan")}
    with compat.hydra_config_set(hydra, OmegaConf.masked_copy(config, ["hydra"])), _registered({**resolvers, **later}):
        with open_dict(config):
            del config["hydra"]
        try:
            resolved = cast("Tree", OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
            return Composed(_unresolved(config), resolved, _environment_reads(_unresolved(config)))
        except OmegaConfBaseException as error:
            message = str(error).partition("\n")[0]
            if found := re.search(r"Interpolation key '([^']+)' not found", message):
                message += "." + nearest(found[1], (key for key, _ in leaves(_unresolved(config))))
            elif message.startswith("Missing mandatory"):
                message = f"It has no value. Give one, as in {error.full_key}=VALUE."
            raise UsageError(f"{error.full_key}: {message}") from None
