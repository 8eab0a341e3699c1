"""Launch a training from a config file. It needs the extra `[launch]`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from looptrainer._utils.errors import require_extra

if TYPE_CHECKING:
    from looptrainer.launch._launcher import Launcher

__all__ = ["Launcher"]


def __getattr__(name: str) -> Any:
    """Import `Launcher` on first use, so that the command line answers without loading torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("launch")
    return import_module(f"{__name__}._launcher").Launcher
