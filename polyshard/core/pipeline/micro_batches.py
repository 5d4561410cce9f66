"""From a step's samples to this rank's micro-batches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polyshard.core.batch.batch import IGNORE, Batch, Sample, Step
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import part_of


class LocalBatch:
    """This rank's share of `samples`, which may be a lazy sequence: no others are read."""

    def __init__(self, mesh: Mesh, samples: Sequence[Sample]) -> None:
        self.mesh, group = mesh, mesh.batch_group
        mine = part_of(len(samples), group.size, group.rank)
        self.samples = list(samples[mine.start : mine.stop])
        self._most = len(part_of(len(samples), group.size, 0))  # that any rank has
        self._like = self.samples[0] if self.samples else samples[0]

    def totals(self, *counts: int) -> list[int]:
        """Each of this rank's `counts`, summed over the ranks that share the step."""
        ops, group = self.mesh.backend, self.mesh.batch_group
        if group.size == 1:
            return list(counts)
        halves = np.array([divmod(count, 2**32) for count in counts])  # FLOPs can overflow int64
        sums = ops.numpy(group.all_reduce(ops.tensor(halves))).tolist()
        return [high * 2**32 + low for high, low in sums]

    def micro_batches(self, size: int, step: Step) -> list[Batch]:
        """Every replica gets as many, if need be of fillers alone."""
        groups = (self.samples[start : start + size] for start in range(0, self._most, size))
        return [micro_batch(self.mesh, each, self._like, step) for each in groups]


def micro_batch(mesh: Mesh, samples: list[Sample], like: Sample, step: Step, **more: Any) -> Batch:
    """Fillers, which have no targets and so change no result, give it a number of tokens that
    context and sequence parallelism can divide. So no rank is ever without a token.
    """
    share = (mesh.tp.rank, mesh.tp.size) if mesh.layout.sequence else (0, 1)
    samples = _filled(samples, share[1] * mesh.cp.size, like)
    return Batch(samples, step, share=share, context=(mesh.cp.rank, mesh.cp.size), **more)


def _filled(samples: list[Sample], multiple: int, like: Sample) -> list[Sample]:
    totals = [sum(len(sample.input_ids) - sample.shared for sample in samples)]
    if like.source is not None:  # an encoder may also write a fixed number of rows a document
        documents = sum(len(sample.lengths) for sample in samples)
        totals += [sum(len(s.source.input_ids) for s in samples if s.source), documents]
    if samples and not any(total % multiple for total in totals):
        return samples
    count = 1 if like.source is None else -documents % multiple or multiple

    def blanks(total: int) -> list[Sample]:
        last = (1 - count - total) % multiple or multiple
        return [Sample.blank(-1, length) for length in [1] * (count - 1) + [last]]

    sources = blanks(totals[1]) if like.source is not None else [None]
    fillers = [replace(b, source=s) for b, s in zip(blanks(totals[0]), sources, strict=True)]
    if like.targets is not None:
        fillers = [replace(b, targets=np.full(len(b.input_ids), IGNORE)) for b in fillers]
    return samples + fillers
