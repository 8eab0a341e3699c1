"""A config that can be stored or shown."""

from __future__ import annotations

import os
import re
from typing import Any

from looptrainer.launch._tree import Tree, escaped, leaves, mapped, reference

_NAME = re.compile(
    r"(^|[._-])(password|passwd|secret|credentials?|authorization|(api|access|secret|private|account)[_-]?key)$"
    r"|(^|[._-])((hub|hf|auth|access|api|wandb|bearer|session|sas|github)[_-])token$|(^|\.)token$",
    re.IGNORECASE,
)
_VARIABLE_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)$", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")
_BY_LOOK = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")  # the Hub's; a login in a URL
_LONG_ENOUGH = 8  # a shorter one is looked for only as a whole value


def is_secret(key: str) -> bool:
    return bool(_NAME.search(key))


def without_secrets(written: Tree, resolved: Tree, kept: Tree) -> tuple[Tree, list[str]]:
    """`kept`, a part of `resolved`, ready for YAML; and the keys that have lost a secret.

    One from the environment becomes a reference to its variable. Any other becomes null or, inside a longer text,
    makes that a missing value.
    """
    variables = {
        os.environ[name]: name
        for key, value in leaves(written)
        for name in _VARIABLE.findall(str(value))
        if os.environ.get(name) and (is_secret(key) or _VARIABLE_NAME.search(name))
    }
    texts = [(key, value) for key, value in leaves(resolved) if isinstance(value, str) and not reference(value)]
    others = {value for key, value in texts if value and is_secret(key)}
    others |= {found for _, value in texts for found in _BY_LOOK.findall(value)}
    # What has a variable's value in it, as "Bearer ..." has, is safe once that is replaced.
    others = {secret for secret in others if not any(known in secret for known in variables)}
    lost = []

    def change(key: str, value: Any) -> Any:
        if isinstance(value, str) and value in variables:
            return f"${{oc.env:{variables[value]}}}"
        whole = isinstance(value, str) and value in others and (is_secret(key) or len(value) >= _LONG_ENOUGH)
        if whole or (is_secret(key) and type(value) in (int, float)):
            lost.append(key)
            return None
        if not isinstance(value, str):
            return value
        if any(secret in value and (len(secret) >= _LONG_ENOUGH or f"//{secret}@" in value) for secret in others):
            lost.append(key)
            return "???"
        value = escaped(value)
        for secret, name in variables.items():
            if len(secret) >= _LONG_ENOUGH or is_secret(key) or f":{secret}@" in value:
                value = value.replace(secret, f"${{oc.env:{name}}}")
        return value

    return mapped(kept, change), lost
