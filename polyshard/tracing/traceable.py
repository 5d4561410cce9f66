"""The entry point, `polyshard.traceable`."""

from typing import Any


def traceable(model: Any) -> Any:
    raise NotImplementedError
