"""Stand in for an attribute of one object for the length of a block. No class is ever changed."""

from collections.abc import Iterator
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def shadow(owner: object, name: str, value: object) -> Iterator[None]:
    """Make `owner.name` give `value`, then put back whatever the instance itself held."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        # Someone who assigned the attribute inside the block meant it to last.
        if attributes.get(name, _ABSENT) is value:
            if before is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = before
