"""A stand-in for CUDA's graphs and streams, on CPU or meta tensors.

As a real graph does, it repeats the recorded operators on the memory that they had, and none of the
Python that called them. A read on the host invalidates the capture.
"""

import itertools
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

READS = ("_local_scalar_dense", "nonzero", "equal", "masked_select")


class Graph(TorchDispatchMode):
    """The part of `torch.cuda.CUDAGraph` that we use."""

    def capture_begin(self, pool, capture_error_mode):
        self.calls, self.mode, self._pool, self.is_valid = [], capture_error_mode, pool, True
        self.__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in READS:
            self.is_valid = False
            raise RuntimeError("operation not permitted when stream is capturing")
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, tree_leaves(result)))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        if not self.is_valid:
            raise RuntimeError("operation failed due to a previous error during capture")

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, results in self.calls:
            for old, new in zip(results, tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(new, torch.ScriptObject):  # a collective's handle
                    new.wait()
                elif new is not old:
                    old.copy_(new)

    def pool(self):
        return self._pool

    def reset(self):
        self.calls = None


def simulated(graph=Graph):
    """Return a context in which the torch backend captures into instances of `graph`."""
    stream = SimpleNamespace(wait_stream=lambda other: None)
    members = {
        "CUDAGraph": graph,
        "graph_pool_handle": itertools.count().__next__,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "device": nullcontext,
        "synchronize": lambda: None,
        "empty_cache": lambda: None,
    }
    # Only that module gets them, since the compiler looks at the real ones.
    return mock.patch("polyshard.backends.torch.cuda_graphs.cuda", SimpleNamespace(**members))
