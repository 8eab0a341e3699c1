"""A config that can be stored or shown: it has no secret, and no value from the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from looptrainer.launch._tree import Tree, children, escaped, is_interpolated, leaves, mapped, reference

_NAME = re.compile(
    r"(^|[._-])(password|passwd|secret|credentials?|authorization|(api|access|secret|private|account)[_-]?key)$"
    r"|(^|[._-])((hub|hf|auth|access|api|wandb|bearer|session|sas|github)[_-])token$|(^|\.)token$",
    re.IGNORECASE,
)
_VARIABLE_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)$", re.IGNORECASE)
_BY_LOOK = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")  # The Hub's token, and a URL's login.
_LONG_ENOUGH = 8  # A shorter text is looked for only as a whole value, as it may be part of others by chance.


def is_secret(key: str) -> bool:
    return bool(_NAME.search(key))


def is_secret_variable(name: str) -> bool:
    return bool(_VARIABLE_NAME.search(name))


def occurs_in(secret: str, text: str) -> bool:
    return secret == text or (secret in text and (len(secret) >= _LONG_ENOUGH or f"//{secret}@" in text))


@dataclass(frozen=True)
class Storable:
    """A config that is ready for YAML.

    Attributes:
        withheld: The keys that have lost a secret which was typed into the config.
        private: The texts that must not be written anywhere in the run's folder.
    """

    config: Tree
    withheld: list[str]
    private: set[str]


def storable(written: Tree, resolved: Tree, used: Collection[str], reads: Mapping[str, Collection[str]]) -> Storable:
    """The `used` keys of `resolved`. `reads` has the environment variables behind each key that has any.

    Such a key is kept as it was written, to be resolved again. A typed secret becomes null or, inside a longer
    text, makes that a missing value.
    """
    names = {name for each in reads.values() for name in each} | set(filter(is_secret_variable, os.environ))
    # Their values may also have come in by another way: through the shell, or a subclass's resolver.
    variables = {os.environ[name]: name for name in sorted(names) if len(os.environ.get(name, "")) >= _LONG_ENOUGH}
    any_variable = re.compile("|".join(map(re.escape, sorted(variables, key=len, reverse=True))) or "(?!)")
    texts = {key: value for key, value in leaves(resolved) if isinstance(value, str) and value and not reference(value)}
    from_environment = {key for key in texts if any(key == own or key.startswith(f"{own}.") for own in reads)}
    typed = {key: any_variable.sub("${}", value) for key, value in texts.items() if key not in from_environment}
    typed |= {key: value for key, value in leaves(written) if key in reads}
    secrets = {value for key, value in typed.items() if is_secret(key) and "${" not in value}
    secrets |= {found for value in typed.values() for found in _BY_LOOK.findall(value) if "${" not in found}
    withheld = []

    def without_secret(key: str, value: Any) -> Any:
        whole = isinstance(value, str) and value in secrets and (is_secret(key) or len(value) >= _LONG_ENOUGH)
        if whole or (is_secret(key) and type(value) in (int, float)):
            withheld.append(key)
            return None
        if not isinstance(value, str):
            return value
        if any(secret != value and occurs_in(secret, value) for secret in secrets):
            withheld.append(key)
            return "???"
        if key in reads:
            return _without_defaults(value, reads[key])
        return any_variable.sub(lambda found: f"${{oc.env:{variables[found[0]]}}}", escaped(value))

    config = {name: _to_store(written[name], resolved[name], str(name), reads) for name in resolved}
    kept = {name: config[name] for name in used}
    while needed := [name for name in config if name not in kept and is_interpolated(name, _only(kept, reads))]:
        kept |= {name: config[name] for name in needed}
    private = {*secrets, *variables, *(texts[key] for key in from_environment)}
    return Storable(mapped(kept, without_secret), withheld, private)


def _to_store(written: Any, resolved: Any, key: str, reads: Collection[str]) -> Any:
    """`resolved`, with the values that read the environment as they were written."""
    if key in reads:
        return written
    if not isinstance(written, (dict, list)):
        return resolved
    pairs = zip(children(written, key), children(resolved, key), strict=True)
    values = [_to_store(own, value, name, reads) for (name, own), (_, value) in pairs]
    return dict(zip(written, values, strict=True)) if isinstance(written, dict) else values


def _only(config: Tree, keys: Collection[str]) -> Tree:
    return {key: value for key, value in leaves(config) if key in keys}


def _without_defaults(expression: str, names: Collection[str]) -> str:
    """A resume that lacks a variable which the run had must fail, and not go on with the default."""
    return re.sub(rf"(oc\.env\s*:\s*(?:{'|'.join(map(re.escape, names))}))\s*,[^${{}}]*}}", r"\1}", expression)
