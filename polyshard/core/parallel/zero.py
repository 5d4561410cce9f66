"""ZeRO: each data-parallel rank keeps a slice of every parameter's rows.

    level   weights   gradients   optimizer state and master weights
    0       whole     whole       whole
    1       whole     whole       a slice
    2       whole     a slice     a slice
    3       a slice   a slice     a slice

At level 3, which is also known as FSDP, the model's own tensors are buffers that its blocks take
turns in. A block's weights are all-gathered into them before each of its passes.
"""

from collections.abc import Callable, Iterable, Mapping

from polyshard.core.backend import Shape, Tensor
from polyshard.core.machine import heap
from polyshard.core.parallel import buckets
from polyshard.core.parallel.parameter import Parameter


def state_shape(p: Parameter) -> Shape:
    """The shape of this rank's reduced gradient, master weight and optimizer state."""
    if p.mesh.layout.zero:
        return buckets.share_shape(p.shape, p.replicas.size)
    return tuple(p.tensor.shape)


def begin_gather(slices: Iterable[tuple[Parameter, Tensor]]) -> list[Callable[[], None]]:
    """All-gather each slice, of any floating type, into its parameter. Returns what to wait for."""
    waits = []
    for group, pairs in buckets.by_group((pair[0].replicas, pair) for pair in slices):
        ops = group.backend
        for dtype in sorted({str(p.tensor.dtype) for p, _ in pairs}):  # a bucket has one type
            alike = [(p.tensor, x) for p, x in pairs if str(p.tensor.dtype) == dtype]
            with ops.no_grad():
                shares = [ops.cast(x, whole) for whole, x in alike]
                waits.append(buckets.begin_gather(group, shares, [whole for whole, _ in alike]))
    return waits


class Prefetcher:
    """At ZeRO-3, all-gathers the next layer's weights while one block computes.

    `held` has each block's parameters by its path, and `slices` this rank's rows by their names.
    """

    def __init__(
        self, held: Mapping[str, list[Parameter]], slices: Mapping[str, Parameter], layers: set[str]
    ) -> None:
        self.held, self.slices, self.layers = held, slices, layers
        self._arriving: dict[str, list[Callable[[], None]]] = {}

    @heap.without_growing()
    def fetch(self, path: str, upcoming: Iterable[str]) -> None:
        """Wait for one block's weights, having asked for those up to the next layer's."""
        wanted: list[str] = []
        taken: set[int] = set()
        for each in (path, *upcoming):
            buffers = {id(p.tensor) for p in self.held[each]}
            if buffers & taken or any(earlier in self.layers for earlier in wanted[1:]):
                break
            wanted.append(each)
            taken |= buffers
        for each in wanted:
            if each not in self._arriving:
                pairs = ((p, self.slices[p.name].tensor) for p in self.held[each])
                self._arriving[each] = begin_gather(pairs)
        for wait in self._arriving.pop(path):
            wait()
