"""`capture` on a GPU: a function's kernels and NCCL collectives, replayed as one CUDA graph."""

from __future__ import annotations

import atexit
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import cuda

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.errors import RunError, Uncapturable

_ALIGNED = 16  # bytes; compiled kernels expect their tensors to start at a multiple of this

_watched = threading.local()  # since a checkpoint's writer may read tensors during a capture


def note_host_work(what: str) -> None:
    """Tell a capture in this thread, if there is one, of work that a graph would not repeat."""
    if (notes := getattr(_watched, "notes", None)) is not None:
        notes.append(what)


@contextmanager
def _refusing_host_work() -> Iterator[None]:
    """Raise `Uncapturable` after any host work, but only at the end.

    A rank that stopped half-way would leave its peers waiting in a collective.
    """
    notes: list[str] = []
    _watched.notes = notes
    try:
        yield
    finally:
        _watched.notes = None
    if notes:
        raise Uncapturable(f"it {notes[0]}")


class CudaGraphs(Backend):
    """The part of the torch backend that captures on a GPU."""

    def capture(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Array | Tensor],
        held: Sequence[Tensor],
    ) -> Callable[..., Sequence[Tensor]]:
        if not self.on_gpu:
            return super().capture(function, inputs, held)
        if self.is_plain:
            raise Uncapturable("kernels is 'plain'")
        if torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled():
            raise Uncapturable("autocast keeps copies of the weights, which a graph would outlive")
        with torch.no_grad(), cuda.device(self.device):  # a new thread starts on the first GPU
            return self._capture(function, inputs, held)

    def _capture(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Array | Tensor],
        held: Sequence[Tensor],
    ) -> _Replay:
        static = _StaticInputs(inputs, self.device)
        static.fill(inputs)

        # The warm-up compiles kernels, connects NCCL, and gives the stream its cuBLAS workspace.
        with self._on_side_stream(), _refusing_host_work():
            examples = function(*static.tensors)
        # In the shared pool, an output could lie where an earlier graph keeps its temporaries.
        outputs = [x.new_empty(x.shape) for x in examples]
        cuda.synchronize()
        cuda.empty_cache()  # a pool cannot use cached blocks, nor free them during a capture
        with self._on_side_stream(), self._recording() as graph:
            for output, x in zip(outputs, function(*static.tensors), strict=True):
                output.copy_(x)
        return _Replay(graph, static, outputs, [x.detach() for x in held])

    @cached_property
    def _side_stream(self) -> Any:
        return cuda.Stream()

    @cached_property
    def _graphs(self) -> weakref.WeakSet[Any]:
        """The graphs in use. They share a pool of memory, since they run one after another."""
        graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        # NCCL's shutdown waits until no graph has its collectives. This runs before it.
        atexit.register(lambda: [graph.reset() for graph in graphs])
        return graphs

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """Queue work on a stream that can be captured, in order with the current one's."""
        main, side = cuda.current_stream(), self._side_stream
        side.wait_stream(main)
        try:
            with cuda.stream(side):
                yield
        finally:
            main.wait_stream(side)

    @contextmanager
    def _recording(self) -> Iterator[Any]:
        """Yield a graph that gets the current stream's work.

        `torch.cuda.graph` would also free the pinned memory that checkpoints reuse.
        """
        graph = cuda.CUDAGraph()
        # PyTorch refuses a pool whose graphs have all gone, so a live one lends its own.
        lender = next(iter(self._graphs), None)
        pool = lender.pool() if lender else cuda.graph_pool_handle()
        with ExitStack() as stack:
            # Neither compiling nor collecting an old graph is allowed during a capture.
            stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            # Other threads, such as NCCL's watchdog, may go on calling CUDA.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                with _refusing_host_work():
                    yield graph
            except RuntimeError as error:  # such as a lack of memory, since the warm-up has passed
                raise Uncapturable(str(error).partition("\n")[0]) from error
            finally:
                _end_capture(graph)
                self._graphs.add(graph)


def _end_capture(graph: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError as error:  # after which PyTorch's allocator and generator are unsound
        cause = str(error.__context__ or error).partition("\n")[0]
        raise RunError(
            f"a CUDA graph was not captured ({cause}); set kernels to 'plain'"
        ) from error


class _StaticInputs:
    """The tensors from which a graph reads its inputs. Those from the host share one buffer."""

    def __init__(self, inputs: Sequence[Array | Tensor], device: str) -> None:
        sizes = [
            x.nbytes + -x.nbytes % _ALIGNED if isinstance(x, np.ndarray) else 0 for x in inputs
        ]
        *self.starts, total = np.cumsum([0, *sizes]).tolist()
        self.buffer = torch.empty(total, dtype=torch.uint8, device=device)
        self.tensors = [
            self._view(x, start) if isinstance(x, np.ndarray) else x.new_empty(x.shape)
            for x, start in zip(inputs, self.starts, strict=True)
        ]

    def _view(self, x: Array, start: int) -> Tensor:
        return (
            self.buffer[start : start + x.nbytes].view(getattr(torch, x.dtype.name)).view(x.shape)
        )

    def fill(self, inputs: Sequence[Array | Tensor]) -> None:
        # A new buffer each time, which PyTorch does not hand out again until its copy has ended.
        pinned = torch.empty_like(self.buffer, device="cpu", pin_memory=self.buffer.is_cuda)
        memory = pinned.numpy()
        for x, start, tensor in zip(inputs, self.starts, self.tensors, strict=True):
            if isinstance(x, np.ndarray):
                memory[start : start + x.nbytes] = x.ravel().view(np.uint8)
            else:
                tensor.copy_(x.detach())
        self.buffer.copy_(pinned, non_blocking=True)


class _Replay:
    """A graph, with all the memory outside its pool that it reads or writes."""

    def __init__(
        self, graph: Any, inputs: _StaticInputs, outputs: list[Tensor], held: list[Tensor]
    ) -> None:
        self.graph, self.inputs, self.outputs, self.held = graph, inputs, outputs, held

    def __call__(self, *inputs: Array | Tensor) -> Sequence[Tensor]:
        self.inputs.fill(inputs)
        self.graph.replay()
        return self.outputs
