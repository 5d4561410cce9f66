"""The checks of `polyshard parity` and `polyshard compare`, as functions for a test suite."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from polyshard.core.backend import Array
from polyshard.storage.hub import Source, expand
from polyshard.tools.compare import comparison as modules
from polyshard.tools.compare.report import Report
from polyshard.tools.parity.comparison import compare

__all__ = ["assert_parity", "compare_modules"]


def assert_parity(
    config: Source,
    *targets: str,
    overrides: Sequence[str] = (),
    steps: int = 3,
    tolerance: float = 1e-4,
) -> None:
    """Fail with the first layer at which a target leaves the first one."""
    __tracebackhide__ = True
    comparison = compare(expand(config), overrides, targets, steps, tolerance)
    if comparison.firsts:
        raise AssertionError(comparison.verdict())


def compare_modules(
    reference: Any,
    candidate: Any,
    *inputs: Array,
    mapping: Mapping[str, str] | None = None,
    ignore: Sequence[str] = (),
    tolerance: float = 1e-4,
) -> Report:
    """Copy the reference's weights into the candidate, and compare the two layer by layer.

    The report's `equal` is the verdict, its `first` is the path of the first layer that differs or
    None, and its `str` explains. `mapping` goes from names in the reference to the candidate's,
    and the layers and weights in `ignore` need no counterpart.
    """
    options = modules.Options(mapping or {}, ignore, tolerance)
    return modules.compare(reference, candidate, inputs, options)
