"""The part of the contract that a backend without autograd or communication can leave out."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from polyshard.core.backend import Backend, Function, Tensor
from polyshard.core.errors import InputError
from polyshard.core.group import Group


class InferenceBackend(Backend):
    trains = False

    def new_group(self, ranks: Sequence[int]) -> Group:
        raise InputError(f"backend {self.name!r} runs in one process; leave tp, pp and dp at 1")

    def apply(self, function: Function, *inputs: Tensor) -> Tensor:
        return function.forward(*inputs)[0]

    def no_grad(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def is_recording(self) -> bool:
        return False

    def requires_grad(self, x: Tensor) -> bool:
        return False

    def detach(self, x: Tensor, *, requires_grad: bool = False) -> Tensor:
        return self._refuse() if requires_grad else x

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(f"backend {self.name!r} is for inference only; train with another")

    backward = grad = set_grad = dropout = adamw = _refuse
