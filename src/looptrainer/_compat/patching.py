"""Stand in for an attribute of one object for the length of a block. No class is ever changed."""

_ABSENT = object()


class patch_attr:
    """Make `owner.name` give `value`, then put back whatever the instance itself held."""

    __slots__ = ("_attributes", "_before", "_name", "_value")

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._attributes, self._name, self._value = vars(owner), name, value

    def __enter__(self) -> None:
        self._before = self._attributes.get(self._name, _ABSENT)
        self._attributes[self._name] = self._value

    def __exit__(self, *error: object) -> None:
        # Someone who assigned the attribute inside the block meant it to last.
        if self._attributes.get(self._name, _ABSENT) is self._value:
            if self._before is _ABSENT:
                del self._attributes[self._name]
            else:
                self._attributes[self._name] = self._before


class patch_all:
    """Several swaps as one. For those of every micro-batch, an `ExitStack` would take longer than they do."""

    __slots__ = ("_swaps",)

    def __init__(self, swaps: list[patch_attr]) -> None:
        self._swaps = swaps

    def __enter__(self) -> None:
        for swap in self._swaps:
            swap.__enter__()

    def __exit__(self, *error: object) -> None:
        for swap in reversed(self._swaps):
            swap.__exit__()
