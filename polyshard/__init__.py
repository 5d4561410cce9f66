"""One transformer definition, any framework, any parallel layout, the same run."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from polyshard.api import *  # noqa: F403
    from polyshard.models.built_in import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Import the public names at their first use, so that the command starts quickly."""
    if name == "__all__" or not name.startswith("_"):
        api = importlib.import_module("polyshard.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module 'polyshard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
