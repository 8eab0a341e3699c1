"""Make a copy of a config that is safe to store or show, without secrets or values from the environment."""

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
_MAY_BE_SECRET = re.compile(
    r"pass|pwd?($|[._])|token($|[._])|key($|[._])|secret|auth|cred|(^|[._])pat$|dsn|signed", re.I
)
_SECRET_PATTERN = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"
)  # The Hub's token, and a URL's login.
_LONG_ENOUGH = 8  # A shorter text is looked for only as a whole value, as it may be part of others by chance.


def is_secret(key: str) -> bool:
    return bool(_NAME.search(key))


def is_secret_variable(name: str) -> bool:
    return bool(_VARIABLE_NAME.search(name))


def may_be_secret(name: str) -> bool:
    """A wider guess, from a key's or a variable's name, for where taking a plain value for a secret does no harm."""
    return bool(_MAY_BE_SECRET.search(name))


def is_private(key: str, value: str) -> bool:
    """Whether an override's value must stay out of a folder's name and of a table."""
    in_environment = (os.environ[name] for name in os.environ if is_secret_variable(name))
    has_variable = any(len(secret) >= _LONG_ENOUGH and secret in value for secret in in_environment)
    return is_secret(key) or bool(_SECRET_PATTERN.search(value)) or has_variable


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
    read = {name for names in reads.values() for name in names}
    texts = {key: value for key, value in leaves(resolved) if isinstance(value, str) and value and not reference(value)}
    from_environment = {key for key in texts if any(key == source or key.startswith(f"{source}.") for source in reads)}
    variables = _SecretVariables([*filter(may_be_secret, read), *filter(is_secret_variable, os.environ)])
    typed = {key: variables.as_references(value) for key, value in texts.items() if key not in from_environment}
    secrets = _typed_secrets(typed | {key: value for key, value in leaves(written) if key in reads})

    config = _needed(
        {name: _to_store(written[name], resolved[name], str(name), reads) for name in resolved}, used, reads
    )
    withheld = {
        key: _placeholder(key, value, secrets) for key, value in leaves(config) if _has_secret(key, value, secrets)
    }

    def stored(key: str, value: Any) -> Any:
        if key in withheld or not isinstance(value, str):
            return withheld.get(key, value)
        return _without_defaults(value, reads[key]) if key in reads else variables.as_references(escaped(value))

    long_values = (os.environ[name] for name in read if len(os.environ[name]) >= _LONG_ENOUGH)
    private = {*secrets, *variables.names, *long_values, *(texts[key] for key in from_environment)}
    return Storable(mapped(config, stored), list(withheld), private)


class _SecretVariables:
    """Secret environment variables, whose values may also reach a config through the shell or a resolver.

    Attributes:
        names: Each variable's name, by its value.
    """

    def __init__(self, names: Collection[str]) -> None:
        self.names = {os.environ[name]: name for name in sorted(names) if len(os.environ[name]) >= _LONG_ENOUGH}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self.names, key=len, reverse=True))) or "(?!)")

    def as_references(self, text: str) -> str:
        return self._pattern.sub(lambda found: f"${{oc.env:{self.names[found[0]]}}}", text)


def _typed_secrets(texts: Mapping[str, str]) -> set[str]:
    by_key = {value for key, value in texts.items() if is_secret(key)}
    by_pattern = {found for value in texts.values() for found in _SECRET_PATTERN.findall(value)}
    return {secret for secret in by_key | by_pattern if "${" not in secret}


def _is_whole_secret(key: str, value: Any, secrets: Collection[str]) -> bool:
    if isinstance(value, str):
        return value in secrets and (is_secret(key) or len(value) >= _LONG_ENOUGH)
    return is_secret(key) and type(value) in (int, float)


def _has_secret(key: str, value: Any, secrets: Collection[str]) -> bool:
    inside = isinstance(value, str) and any(secret != value and occurs_in(secret, value) for secret in secrets)
    return inside or _is_whole_secret(key, value, secrets)


def _placeholder(key: str, value: Any, secrets: Collection[str]) -> str | None:
    return None if _is_whole_secret(key, value, secrets) else "???"


def _needed(config: Tree, used: Collection[str], reads: Collection[str]) -> Tree:
    """The `used` keys, and those that their unresolved expressions refer to."""
    kept = {name: config[name] for name in used}
    while more := [name for name in config if name not in kept and is_interpolated(name, _only(kept, reads))]:
        kept |= {name: config[name] for name in more}
    return kept


def _to_store(written: Any, resolved: Any, key: str, reads: Collection[str]) -> Any:
    """`resolved`, with the values that read the environment as they were written."""
    if key in reads:
        return written
    if not isinstance(written, (dict, list)):
        return resolved
    pairs = zip(children(written, key), children(resolved, key), strict=True)
    values = [_to_store(source, value, name, reads) for (name, source), (_, value) in pairs]
    return dict(zip(written, values, strict=True)) if isinstance(written, dict) else values


def _only(config: Tree, keys: Collection[str]) -> Tree:
    return {key: value for key, value in leaves(config) if key in keys}


def _without_defaults(expression: str, names: Collection[str]) -> str:
    """Drop these variables' `oc.env` defaults, so that a resume fails if it lacks a variable that the run had."""
    return re.sub(rf"(oc\.env\s*:\s*(?:{'|'.join(map(re.escape, names))}))\s*,[^${{}}]*}}", r"\1}", expression)
