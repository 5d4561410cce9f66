"""`polyshard parity`, for a test suite."""

from __future__ import annotations

from collections.abc import Sequence

from polyshard.tools.parity.comparison import compare
from polyshard.weights.hub import Source, expand

__all__ = ["assert_parity"]


def assert_parity(
    config: Source,
    *targets: str,
    overrides: Sequence[str] = (),
    steps: int = 3,
    tolerance: float = 1e-4,
) -> None:
    """Fails with the first layer at which a target leaves the first one."""
    __tracebackhide__ = True
    comparison = compare(expand(config), overrides, targets, steps, tolerance)
    if comparison.firsts:
        raise AssertionError(comparison.verdict())
