"""One transformer definition, any framework, any parallel layout, the same run."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from polyshard.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The public names are imported at their first use, so that the command starts quickly."""
    api = importlib.import_module("polyshard.api") if name == "__all__" or name[0] != "_" else None
    if api is None or name not in ["__all__", *api.__all__]:
        raise AttributeError(f"module 'polyshard' has no attribute {name!r}")
    return getattr(api, name)


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
