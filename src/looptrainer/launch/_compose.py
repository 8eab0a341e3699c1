"""Turn YAML files and overrides into a resolved config. Hydra composes, and OmegaConf interpolates."""

from __future__ import annotations

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from looptrainer import compat
from looptrainer._utils.errors import UsageError, nearest
from looptrainer._utils.yaml_files import MOST_BYTES, require_file
from looptrainer.launch import _hydra
from looptrainer.launch._tree import Tree, children, leaves, mapped

Resolvers = Mapping[str, Callable[..., Any]]
_KEY = re.compile(r"\$\{\s*([\w.]+)\s*\}")
_ENV = re.compile(r"\boc\.env(?=\s*:)")


def _composed(path: Path, overrides: Sequence[str]) -> DictConfig:
    require_file(path)
    try:
        return _hydra.load(path, overrides)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        if isinstance(error, UsageError):
            raise
        message = str(error).partition("\nConfig search path:")[0].strip()
        if found := re.match(r"Could not (?:override|delete from config\.) '([^']+)'", message):
            with suppress(HydraException):
                known = _unresolved(_hydra.load(path, []))
                message += "\n" + nearest(found[1], (key for key, _ in leaves(known) if key[:6] != "hydra.")).strip()
        raise UsageError(f"{path.name}: {message.strip()}") from None


def _unresolved(config: DictConfig) -> Tree:
    return cast("Tree", OmegaConf.to_container(config))


def _refuse_explosion(path: Path, written: Tree) -> None:
    """Interpolations can multiply as aliases do. Those that name a key from the top are followed here."""
    texts, below = {key: str(value) for key, value in leaves(written)}, defaultdict(list)
    for key in texts:
        for outer in itertools.accumulate(key.split("."), "{}.{}".format):
            below[outer].append(key)

    @cache
    def size(name: str) -> int:
        own = [texts[key] for key in below.get(name, ())]
        return sum(len(text) + 8 + sum(map(size, _KEY.findall(text))) for text in own)

    with suppress(RecursionError):  # OmegaConf names a key that refers to itself.
        if sum(map(size, map(str, written))) > 2 * MOST_BYTES:
            raise UsageError(
                f"With its interpolations written out, {path.name} is larger than {2 * MOST_BYTES // 1024} KB."
            )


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
    _refuse_explosion(path, {key: node for key, node in _unresolved(config).items() if key != "hydra"})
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
