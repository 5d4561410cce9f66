"""Keeping the compiler from saving a dequantised matrix for the backward pass.

It would see that both passes compute the same matrix, and keep the first: the whole model in 16
bits. So dequantising is an operator that it cannot look into. That takes the matmul's other
operand too, which differs between the passes, so the two calls cannot be merged.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from polyshard.core.backend import Backend, Tensor

Method = TypeVar("Method", bound=Callable[..., Tensor])

_numbers = itertools.count()
_backends: weakref.WeakValueDictionary[int, Backend] = weakref.WeakValueDictionary()


def register(ops: Backend) -> int:
    """Return the number that stands for a backend in a graph, which can hold no object."""
    _backends[number := next(_numbers)] = ops
    return number


def to_the_compiler(dequantise: Method) -> Method:
    """Have a form of `dequantise` run as it is, as one operator of a compiled graph."""

    @functools.wraps(dequantise)
    def method(ops: Any, packed: Tensor, columns: int, like: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return _operator(ops.number, packed, columns, like.detach())
        return dequantise(ops, packed, columns, like)

    return cast(Method, method)


def _run(number: int, packed: Tensor, columns: int, like: Tensor) -> Tensor:
    return _backends[number].dequantise(packed, columns, like).contiguous()


_operator = torch.library.custom_op(
    "polyshard::opaque_dequantise",
    _run,
    mutates_args=(),
    schema="(int number, Tensor packed, SymInt columns, Tensor like) -> Tensor",
)
_operator.register_fake(lambda _, packed, columns, like: like.new_empty([len(packed), columns]))
