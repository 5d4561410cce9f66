"""Dividing a step's samples among replicas, and a replica's share into micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.batch.step import Step
from polyshard.core.batch.tokens import WHOLE, Part
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import part_of


@dataclass(frozen=True)
class LocalBatch:
    """This replica's share of a step's samples."""

    mesh: Mesh
    samples: list[Sample]
    most: int  # the number of samples that the first replica has, which no other exceeds
    template: Sample  # any sample of the step, which shows what arrays a filler needs
    attached: Sequence[Any] = ()  # if there are any, one for each of its micro-batches

    @classmethod
    def of(cls, mesh: Mesh, samples: Sequence[Sample]) -> LocalBatch:
        """Read this replica's part of `samples`, which may be lazy."""
        group = mesh.batch_group
        mine = part_of(len(samples), group.size, group.rank)
        own = list(samples[mine.start : mine.stop])
        most = len(part_of(len(samples), group.size, 0))
        return cls(mesh, own, most, own[0] if own else samples[0])

    def map(self, change: Callable[[Sample], Sample]) -> LocalBatch:
        """Return this share with every sample changed."""
        samples = [change(sample) for sample in self.samples]
        template = samples[0] if samples else change(self.template)
        return replace(self, samples=samples, template=template)

    def totals(self, *counts: int) -> list[int]:
        """Sum each of this replica's `counts` over the replicas that share the step."""
        ops, group = self.mesh.backend, self.mesh.batch_group
        if group.size == 1:
            return list(counts)
        words = np.array([divmod(count, 2**32) for count in counts])  # FLOPs can overflow int64
        sums = ops.numpy(group.all_reduce(ops.tensor(words))).tolist()
        return [high * 2**32 + low for high, low in sums]

    def micro_batches(self, size: int, step: Step) -> list[Batch]:
        """Cut the samples into as many micro-batches as every other replica has.

        The last may hold nothing but fillers.
        """
        groups = [self.samples[start : start + size] for start in range(0, self.most, size)]
        return [
            micro_batch(self.mesh, samples, self.template, step, attached=attached)
            for samples, attached in zip(groups, self.attached or [None] * len(groups), strict=True)
        ]


def micro_batch(
    mesh: Mesh, samples: list[Sample], template: Sample, step: Step, **fields: Any
) -> Batch:
    """Pack `samples`, with fillers that let context and sequence parallelism divide their rows.

    Fillers have no targets, and so change no result. With them, no rank is ever without a token.
    """
    context = Part(mesh.cp.rank, mesh.cp.size)
    sequence = Part(mesh.tp.rank, mesh.tp.size) if mesh.layout.sequence else WHOLE
    samples = samples + _fillers(samples, sequence.size * context.size, template)
    return Batch.of(samples, step, context=context, sequence=sequence, **fields)


def _fillers(samples: Sequence[Sample], multiple: int, template: Sample) -> list[Sample]:
    """Return the fillers that bring the numbers of rows to a positive `multiple`."""
    rows = sum(sample.row_count for sample in samples)
    if template.source is None:
        if samples and rows % multiple == 0:
            return []
        return [_filler(length, template) for length in _filler_lengths(rows, 1, multiple)]

    # An encoder may write a fixed number of rows for each document, so those must divide too.
    documents = sum(len(sample.lengths) for sample in samples)
    source_rows = sum(len(sample.source.input_ids) for sample in samples if sample.source)
    if samples and not any(total % multiple for total in (rows, source_rows, documents)):
        return []
    count = -documents % multiple or multiple
    lengths = _filler_lengths(rows, count, multiple)
    source_lengths = _filler_lengths(source_rows, count, multiple)
    return [
        replace(_filler(length, template), source=_filler(source_length, template.source))
        for length, source_length in zip(lengths, source_lengths, strict=True)
    ]


def _filler_lengths(rows: int, count: int, multiple: int) -> list[int]:
    """Return the `count` least positive lengths that, with `rows`, add up to a `multiple`."""
    last = (1 - count - rows) % multiple or multiple
    return [1] * (count - 1) + [last]


def _filler(length: int, template: Sample) -> Sample:
    return Sample.blank(
        0,
        length,
        targets=None if template.targets is None else np.full(length, IGNORE),
        extras={k: np.zeros([length, *x.shape[1:]], x.dtype) for k, x in template.extras.items()},
        is_filler=True,
    )
