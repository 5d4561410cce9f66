"""Helper processes. Unlike ranks, they join no job, and the launcher does not watch or end them."""

from __future__ import annotations

import sys
from collections.abc import Callable


def helper_command(function: Callable[..., object], *arguments: str) -> list[str]:
    """Return the command that calls a module's top-level `function` in a new interpreter."""
    statements = [
        "import sys",
        f"from {function.__module__} import {function.__name__}",
        # "" is the working directory, where a folder named `torch` would shadow the framework.
        "sys.path[:] = filter(None, sys.path)",
        f"{function.__name__}(*sys.argv[1:])",
    ]
    return [sys.executable, "-c", "; ".join(statements), *arguments]
