"""Calling the C kernels on a framework's tensors, and recording their results for autograd."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from polyshard.backends.cpu import build
from polyshard.backends.cpu.program import Launch, Program
from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.errors import Uncapturable
from polyshard.core.machine.devices import cpu_has

HAS_WIDE_VECTORS = cpu_has("avx2", "fma")  # without which a framework multiplies faster than C
HAS_TILES, TILE_ROWS = cpu_has("amx_bf16"), 16  # frameworks use AMX tiles for bf16, and C does not
_ON_HOST = type(None), Number, np.ndarray

Kernel = Callable[..., Launch | None]


class CallsC(Backend):
    """The base of the classes that give kernels in C to a backend that has `memory`."""

    def thread_count(self) -> int:
        """Return the number of threads that the C kernels may use."""
        return self._threads

    @functools.cached_property
    def _threads(self) -> int:
        return self.job.threads

    def finish_queued_work(self) -> None:
        """Wait until the framework will read and write no more. Only an asynchronous one must."""

    def empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Return a tensor in the type of `like`, for a C kernel to fill completely."""
        return self.zeros(shape, like)

    def obstacle_to_c(self) -> str | None:
        """Return the reason why the C kernels cannot serve now, if there is one.

        A backend adds whatever must see each operation, such as a tracer or autocast.
        """
        if self.on_gpu:
            return f"{self.name} captures nothing on a GPU"
        if self.is_compiling():
            return "it is being compiled"
        return "kernels is 'plain'" if self.is_plain else _obstacle_to_building()

    def can_call_c(self, like: Tensor) -> bool:
        """Return whether C can serve a kernel whose plain form autocast does not change."""
        if self.is_compiling():
            return False
        with self.no_autocast(like):
            return not self.obstacle_to_c()

    def has_faster_linear(self, x: Tensor) -> bool:
        """Return whether `x` has many rows in bf16, which a framework multiplies in AMX tiles."""
        return x.shape[0] > TILE_ROWS and "bfloat16" in str(x.dtype) and HAS_TILES

    @contextmanager
    def writing(self, x: Tensor) -> Iterator[Array]:
        """Yield a CPU tensor's own memory, so that loading it needs no second copy."""
        if (arrays := self.arrays_of(x)) is None:
            with super().writing(x) as staged:
                yield staged
            return
        self.finish_queued_work()
        yield arrays[0]

    def arrays_of(self, *operands: Any) -> list[Any] | None:
        """Replace the tensors among `operands` by their memory, or return None if one hides it."""
        try:
            return [x if isinstance(x, _ON_HOST) else self.memory(x) for x in operands]
        except Uncapturable:
            return None

    def run_in_c(self, kernel: Kernel, *operands: Any) -> bool:
        """Run a C kernel on tensors, arrays and numbers, and return whether it can take them."""
        arrays = self.arrays_of(*operands)
        return arrays is not None and self.launch_all([kernel(*arrays)])

    def launch_all(self, launches: Sequence[Launch | None]) -> bool:
        """Run the launches unless one of them is None, and return whether they have run."""
        able = [launch for launch in launches if launch is not None]
        if len(able) == len(launches):
            Program(able).run(self.thread_count())
        return len(able) == len(launches)

    def filled_in_c(
        self, kernel: Kernel, shape: Sequence[int], like: Tensor, *operands: Any
    ) -> Tensor | None:
        """Return a new tensor that a C kernel has filled, or None if C cannot serve."""
        if self.obstacle_to_c():
            return None
        out = self.empty(shape, like)
        return out if self.run_in_c(kernel, out, *operands) else None

    def must_run(self, kernel: Kernel, *operands: Any) -> None:
        """Run a kernel that has no other form at this point, such as a backward pass."""
        if not self.run_in_c(kernel, *operands):
            raise TypeError(f"{kernel.__name__} cannot take these tensors; set kernels to 'plain'")

    def recorded(
        self,
        out: Tensor,
        inputs: Sequence[Tensor],
        saved: Sequence[Tensor],
        backward: Callable[..., Sequence[Tensor]],
    ) -> Tensor:
        """Have autograd take `out` for a function of `inputs`, with that backward pass."""
        if not (self.is_recording() and any(map(self.requires_grad, inputs))):
            return out
        return self.apply(Computed([(out, saved)], backward), *inputs)

    @functools.cached_property
    def in_fp32(self) -> Tensor:
        """A tensor to name the type of results that are always in fp32."""
        return self.tensor(np.zeros(1, np.float32))


@dataclass(frozen=True)
class Computed:
    """The autograd function of a result that C has already computed."""

    results: list[tuple[Tensor, Sequence[Tensor]]]  # emptied, or the graph would keep them
    backward: Callable[..., Sequence[Tensor]]
    has_second_derivative: bool = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return self.results.pop()


@functools.cache
def _obstacle_to_building() -> str | None:
    if why := build.obstacle():
        logging.getLogger("polyshard").warning("a CPU is slower without the C kernels: %s", why)
    return why
