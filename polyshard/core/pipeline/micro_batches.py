"""From a step's samples to this rank's micro-batches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polyshard.core.nn.batch import IGNORE, Batch, Sample, Step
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
        """Fillers, which have no targets and so change no result, give every replica as many, and
        give each a number of tokens that sequence parallelism can divide.
        """
        tp = self.mesh.tp
        share = (tp.rank, tp.size) if self.mesh.layout.sequence else (0, 1)
        groups = (self.samples[start : start + size] for start in range(0, self._most, size))
        return [Batch(filled(each, share[1], self._like), step, share=share) for each in groups]


def filled(samples: list[Sample], multiple: int, like: Sample) -> list[Sample]:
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
    return samples + [
        replace(blank, targets=np.full(len(blank.input_ids), IGNORE), source=source)
        for blank, source in zip(blanks(totals[0]), sources, strict=True)
    ]
