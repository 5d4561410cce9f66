"""The part of a backend that decodes, recurs and dequantises on a CPU, with C kernels."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Number
from typing import Any, TypeVar, cast

import numpy as np

from polyshard.backends.cpu import kernels
from polyshard.backends.cpu.kernels import Launch, Program
from polyshard.backends.cpu.recorder import Recorder
from polyshard.backends.cpu.redirect import redirected
from polyshard.backends.cpu.values import Value
from polyshard.core.backend import KERNELS, Array, Backend, Tensor
from polyshard.core.errors import Uncapturable
from polyshard.core.group import Group
from polyshard.core.joining import joined
from polyshard.core.kernels.documents import Documents
from polyshard.core.kernels.grouped import Segments
from polyshard.core.kernels.nf4 import matrices_at_once
from polyshard.core.kernels.paged import Pages
from polyshard.core.kernels.recurrence import Operands
from polyshard.core.machine.devices import cpu_has

_HAS_TILES, _TILE_ROWS = cpu_has("amx_bf16"), 16
_FEW_ROWS = 96  # up to this many rows of input, C multiplies by an NF4 matrix without writing it
_ON_HOST = type(None), Number, np.ndarray

Kernel = Callable[..., Launch | None]
Collective = TypeVar("Collective", bound=Callable[..., Tensor])


class CpuDecoding(Backend):
    """A base that gives `capture` and the C kernels to a backend that has `memory`."""

    def thread_count(self) -> int:
        """Return the number of threads that the C kernels may use."""
        return self.job.threads

    def finish_queued_work(self) -> None:
        """Wait until the framework will read and write no more. Only an asynchronous one must."""

    def empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Return a tensor in the type of `like`, for a C kernel to fill completely."""
        return self.zeros(shape, like)

    def obstacle_to_c(self) -> str | None:
        """Return the reason why the C kernels cannot serve now, if there is one."""
        if self.on_gpu:
            return f"{self.name} captures nothing on a GPU"
        return "kernels is 'plain'" if self.is_plain else _obstacle_to_building()

    def has_faster_linear(self, x: Tensor) -> bool:
        """Return whether `x` has many rows in bf16, which a framework multiplies in AMX tiles."""
        return x.shape[0] > _TILE_ROWS and "bfloat16" in str(x.dtype) and _HAS_TILES

    @contextmanager
    def writing(self, x: Tensor) -> Iterator[Array]:
        """Yield a CPU tensor's own memory, so that loading it needs no second copy."""
        try:
            values = self.memory(x)
        except Uncapturable:
            values = None
        if values is None:
            with super().writing(x) as staged:
                yield staged
            return
        self.finish_queued_work()
        yield values

    def capture(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Array | Tensor],
        held: Sequence[Tensor],
    ) -> Callable[..., Sequence[Tensor]]:
        if obstacle := self.obstacle_to_c():
            raise Uncapturable(obstacle)
        recorder = Recorder(self, held)
        # A backend's fast forms call its framework, which a value cannot enter.
        methods = {name: functools.partial(each.plain, self) for name, each in KERNELS.items()}
        methods |= {name: getattr(recorder, name) for name in vars(Recorder) if name[0] != "_"}
        arrays = [x if isinstance(x, np.ndarray) else self.memory(x) for x in inputs]
        with self.no_grad(), redirected(self, methods):
            values = [recorder.new(array.shape, array.dtype) for array in arrays]
            try:
                outputs = function(*values)
            except Uncapturable:
                raise
            except Exception as error:  # a plain call raises it again, if recording is not at fault
                raise Uncapturable(
                    f"it raises {type(error).__name__} ({error}) on tensors without values"
                ) from error
            return recorder.replay([value.array for value in values], outputs)

    def prefilling(self) -> AbstractContextManager[Any]:
        """Have the C kernel multiply by weights, which gives a row the same bits in any batch.

        oneDNN would also build a kernel for each new number of rows, and keep 250 KB for it.
        """
        if self.obstacle_to_c():
            return nullcontext()
        return redirected(self, {"linear": functools.partial(self._linear_in_c, self.linear)})

    def _linear_in_c(
        self, own: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        if x.ndim == 2 and not (self.is_recording() or self.has_faster_linear(x)):
            out = self.zeros([x.shape[0], weight.shape[0]], x)
            if self._run_in_c(kernels.linear, out, x, weight, bias):
                return out
        return own(x, weight, bias)

    # In a step that is not captured

    def paged_attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        pages: Pages,
        scale: float,
        *,
        window: int | None = None,
        softcap: float | None = None,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        options: dict[str, Any] = {
            "window": window,
            "softcap": softcap,
            "bias": bias,
            "sinks": sinks,
        }
        if not self.obstacle_to_c():
            out, operands = self.zeros(q.shape, q), (q, keys, values, pages.table, pages.counts)
            if self._run_in_c(kernels.paged_attention, out, *operands, scale, *options.values()):
                return out
        return super().paged_attention(q, keys, values, pages, scale, **options)

    def scan_logits(self, logits: Tensor, with_lse: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        if not self.obstacle_to_c():
            best, is_finite = self._column(logits, np.int64), self._column(logits, np.int64)
            lse = self._column(logits, np.float32) if with_lse else None
            if self._run_in_c(kernels.scan_logits, best, is_finite, lse, logits):
                return best, is_finite, lse
        return super().scan_logits(logits, with_lse)

    def gumbel_max(
        self, scores: Tensor, streams: Tensor, temperature: Tensor, cutoff: Tensor | None = None
    ) -> Tensor:
        if not self.obstacle_to_c():
            out = self._column(scores, np.int64)
            if self._run_in_c(kernels.gumbel_max, out, scores, streams, temperature, cutoff):
                return out
        return super().gumbel_max(scores, streams, temperature, cutoff)

    # In the training pass that follows sampling

    def logit_moments(self, logits: Tensor, cap: float | None) -> Tensor:
        if not (cap or self.obstacle_to_c()):
            out = self.tensor(np.zeros((logits.shape[0], 2), np.float32))
            if self._run_in_c(kernels.logit_moments, out, logits):
                return out
        return super().logit_moments(logits, cap)

    # Matrices in NF4

    def dequantise(self, packed: Tensor, columns: int, like: Tensor) -> Tensor:
        if self._can_call_c(like):
            out = self.empty([packed.shape[0], columns], like)
            if self._run_in_c(kernels.dequantise, out, packed):
                return out
        return super().dequantise(packed, columns, like)

    def nf4_matmul(self, x: Tensor, packed: Tensor, columns: int, tb: bool) -> Tensor:
        if tb and x.ndim == 2 and self._reads_nf4_in_c(x, x.shape[0]):
            out = self.empty([x.shape[0], packed.shape[0]], x)
            if self._run_in_c(kernels.linear, out, x, packed):
                return out
        return super().nf4_matmul(x, packed, columns, tb)

    def nf4_grouped_matmul(
        self, x: Tensor, packed: Tensor, columns: int, segments: Segments, tb: bool
    ) -> Tensor:
        """Dequantise a few groups' matrices at a time, and skip those that get no rows."""
        if self.on_gpu or self.is_compiling():
            return super().nf4_grouped_matmul(x, packed, columns, segments, tb)
        height, counts = packed.shape[0] // len(segments), np.diff(segments.spans)[:, 0]
        if tb and self._reads_nf4_in_c(x, x.shape[0] // np.count_nonzero(counts)):
            out = self.empty([x.shape[0], height], x)
            if self._run_in_c(kernels.grouped_linear, out, x, packed, counts):
                return out
        products, at_once = [], matrices_at_once(height, columns)
        for first in range(0, len(counts), at_once):
            if (some := counts[first : first + at_once]).any():
                start, last = segments.spans[first][0], first + len(some)
                rows = self.rows(x, start, start + int(some.sum()))
                stack = self.rows(packed, first * height, last * height)
                groups = Segments(self, self.tensor(some), some)
                products.append(super().nf4_grouped_matmul(rows, stack, columns, groups, tb))
        return joined(self, products, 0)

    def _reads_nf4_in_c(self, x: Tensor, rows: int) -> bool:
        """Return whether the C kernel is the faster route, if each matrix gets so many rows."""
        if self.is_compiling() or self.obstacle_to_c():
            return False
        return rows <= (_TILE_ROWS if self.has_faster_linear(x) else _FEW_ROWS)

    # Recurrent layers

    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents
    ) -> Tensor:
        passes = kernels.causal_conv, kernels.causal_conv_gradients
        y = self._apply_in_c(*passes, [x, weight, bias], documents.on_host, like=x)
        return super().causal_conv(x, weight, bias, documents) if y is None else y

    def recurrence(self, operands: Operands, documents: Documents) -> Tensor:
        passes = kernels.recurrence, kernels.recurrence_gradients
        y = self._apply_in_c(*passes, operands, documents.on_host, like=operands.v)
        return super().recurrence(operands, documents) if y is None else y

    def causal_conv_step(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, rows: Tensor
    ) -> Tensor:
        y = self._result_in_c(kernels.causal_conv_step, x, weight, bias, tails, rows, like=x)
        return super().causal_conv_step(x, weight, bias, tails, rows) if y is None else y

    def recurrence_prefill(
        self, operands: Operands, documents: Documents, states: Tensor, rows: Tensor
    ) -> Tensor:
        given = *operands, documents.on_host, states, rows
        y = self._result_in_c(kernels.recurrence, *given, like=operands.v)
        return super().recurrence_prefill(operands, documents, states, rows) if y is None else y

    def recurrence_step(self, operands: Operands, states: Tensor, rows: Tensor) -> Tensor:
        y = self._result_in_c(kernels.recurrence, *operands, None, states, rows, like=operands.v)
        return super().recurrence_step(operands, states, rows) if y is None else y

    def _apply_in_c(
        self,
        forward: Kernel,
        backward: Kernel,
        operands: Sequence[Tensor | None],
        *settings: Any,
        like: Tensor,
    ) -> Tensor | None:
        """Return a kernel's differentiable result, which is such as `like`, if C can compute it."""
        if (out := self._result_in_c(forward, *operands, *settings, like=like)) is None:
            return None
        is_given = [x is not None for x in operands]
        function = _Computed([out], self, backward, is_given, settings)
        return self.apply(function, *(x for x in operands if x is not None))

    def _result_in_c(self, kernel: Kernel, *operands: Any, like: Tensor) -> Tensor | None:
        if not self._can_call_c(like):
            return None
        out = self.zeros(like.shape, like)
        self.finish_queued_work()  # which may yet read a state that the kernel changes
        return out if self._run_in_c(kernel, out, *operands) else None

    def _can_call_c(self, like: Tensor) -> bool:
        """Return whether C can serve a kernel whose plain form autocast does not change."""
        if self.is_compiling():
            return False
        with self.no_autocast(like):
            return not self.obstacle_to_c()

    def _column(self, x: Tensor, dtype: type) -> Tensor:
        return self.tensor(np.zeros((x.shape[0], 1), dtype))

    def _run_in_c(self, kernel: Kernel, *operands: Any) -> bool:
        """Run a C kernel on tensors, arrays and numbers, and return whether it can take them."""
        try:
            arrays = [x if isinstance(x, _ON_HOST) else self.memory(x) for x in operands]
        except Uncapturable:
            return False
        launch = kernel(*arrays)
        if launch is not None:
            Program([launch]).run(self.thread_count())
        return launch is not None


@dataclass(frozen=True)
class _Computed:
    """The autograd function of a result that C has computed. It saves only its operands.

    `kernel` takes their gradients, the result's, the operands and `settings`, with None for an
    operand that is not given.
    """

    result: list[Tensor]  # emptied by `forward`, or the graph would keep it
    ops: CpuDecoding
    kernel: Kernel
    is_given: Sequence[bool]
    settings: Sequence[Any]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return self.result.pop(), tensors

    def backward(self, grad: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        grads = [self.ops.zeros(x.shape, x) for x in tensors]
        operands = *self._with_gaps(grads), grad, *self._with_gaps(tensors), *self.settings
        if not self.ops._run_in_c(self.kernel, *operands):
            raise TypeError(f"no C kernel takes a gradient of {type(grad)} in {grad.dtype}")
        return grads

    def _with_gaps(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        given = iter(tensors)
        return [next(given) if is_given else None for is_given in self.is_given]


def recordable(collective: Collective) -> Collective:
    """Let a recorded step call a group's `all_reduce` or `all_gather`, as each replay then does."""

    @functools.wraps(collective)
    def method(group: Group, x: Tensor) -> Tensor:
        if not isinstance(x, Value):
            return collective(group, x)
        shape = [group.size, *x.shape] if "gather" in collective.__name__ else x.shape
        out = x.recorder.new(shape, x.array.dtype)
        # As a view it is copied first, so that an all-reduce in place changes no held tensor.
        return x.recorder.call(lambda ops, x: collective(group, x), out, x.view(x.array))

    return cast(Collective, method)


@functools.cache
def _obstacle_to_building() -> str | None:
    if why := kernels.obstacle():
        logging.getLogger("polyshard").warning(
            "decoding, QLoRA and recurrent layers are slower without C kernels: %s", why
        )
    return why
