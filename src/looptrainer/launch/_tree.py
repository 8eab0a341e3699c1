"""Helpers for walking a config made of nested dicts and lists."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from omegaconf import OmegaConf

Tree = dict[str, Any]
REFERENCE = re.compile(r"\$\{(built|plan):([\w.]+)\}")


def children(node: Any, key: str) -> list[tuple[str, Any]]:
    if not isinstance(node, (dict, list)):
        return []
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return [(f"{key}.{name}" if key else str(name), child) for name, child in items]


def leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of the config with its dotted key."""
    if not (below := children(node, key)):
        yield key, node
    for name, child in below:
        yield from leaves(child, name)


def mapped(node: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """A copy, with `change(key, value)` for each value that is no dict or list."""
    if not isinstance(node, (dict, list)):
        return change(key, node)
    values = [mapped(child, change, name) for name, child in children(node, key)]
    return dict(zip(node, values, strict=True)) if isinstance(node, dict) else values


def reference(value: Any) -> re.Match[str] | None:
    return REFERENCE.fullmatch(value) if isinstance(value, str) else None


def is_interpolated(key: Any, written: Tree) -> bool:
    """Whether any value of `written` refers to this key at the top of the config."""
    pattern = re.compile(rf"(\$\{{|oc\.[\w.]+:)[\s.]*{re.escape(str(key))}\s*[.,\[}}]")
    return any(isinstance(value, str) and pattern.search(value) for _, value in leaves(written))


def escaped(value: Any) -> Any:
    """Escape `${` in resolved text, so that OmegaConf doesn't interpolate it when it reads it again."""
    if not isinstance(value, str) or reference(value):
        return value
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)


def as_yaml(tree: Tree) -> str:
    return OmegaConf.to_yaml(OmegaConf.create(tree))
