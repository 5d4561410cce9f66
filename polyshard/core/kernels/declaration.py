"""The declaration of a kernel: a method in its plain form, with a check that exercises it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from polyshard.core.tensors import Tensor

# The size of the matrices in checks.
ROWS, WIDTH = 200, 96


class Inputs:
    """A source of random tensors for a check. Each instance gives the same sequence of values,
    and every precision holds them exactly.
    """

    def __init__(self, ops: Any, precision: str) -> None:
        self.ops = ops
        self.like = ops.parameter((1,), precision)
        self.rng = np.random.default_rng(0)
        self.leaves: list[Tensor] = []

    def __call__(self, *shape: int, in_fp32: bool = False) -> Tensor:
        values = (np.round(self.rng.normal(size=shape) * 32) / 64).astype(np.float32)
        return self.ops.tensor(values, None if in_fp32 else self.like)

    def leaf(self, *shape: int) -> Tensor:
        """Return a tensor whose gradient is checked too."""
        self.leaves.append(self.ops.detach(self(*shape), requires_grad=self.ops.trains))
        return self.leaves[-1]

    def with_gradients(self, output: Tensor) -> list[Tensor]:
        """Return `output` and, on a backend that trains, the gradient of each leaf."""
        if not (self.ops.trains and self.leaves):
            return [output]
        self.ops.backward([output], [self(*output.shape)])
        return [output, *map(self.ops.grad, self.leaves)]


# A check calls one kernel of a backend, and returns the tensors on which all forms must agree.
Check: TypeAlias = Callable[[Any, Inputs], Sequence[Tensor]]
Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Declaration:
    plain: Callable[..., Any]
    check: Check
    needs_training: bool  # an inference backend does not have it


KERNELS: dict[str, Declaration] = {}  # by the name of the method


def kernel(check: Check, *, needs_training: bool = False) -> Callable[[Method], Method]:
    """Declare a method as a kernel's plain form.

    Backends may then override it, `kernels = "plain"` restores it, and `doctor` and the conformance
    suite run `check` on it.
    """

    def declare(plain: Method) -> Method:
        KERNELS[plain.__name__] = Declaration(plain, check, needs_training)
        return plain

    return declare
