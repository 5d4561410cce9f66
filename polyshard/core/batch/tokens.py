"""The tokens of a micro-batch, laid end to end and divided among ranks.

A *token* is a place in the documents. A *row* is what a layer computes for one. The two differ in
that a prompt which some documents share has its rows once, and in that context parallelism gives
each rank only a run of the rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.parallel.sharding import part_of


class Part(NamedTuple):
    """One rank's equal part of something that `size` ranks divide."""

    rank: int = 0
    size: int = 1


WHOLE = Part()


@dataclass(frozen=True, eq=False)
class PackedTokens:
    """Some samples' tokens, and the named arrays from which layers read about them.

    `samples` and `lengths` describe whole documents. `targets` and `extras` have a value for each
    of this rank's rows, as do the `indices` "input_ids" and "position_ids".
    """

    samples: tuple[Sample, ...]
    lengths: tuple[int, ...]  # of the documents, with those of fillers last
    context: Part  # this rank's part of the rows, under context parallelism
    sequence: Part  # its part of those outside tensor-parallel regions, under sequence parallelism
    # These two are stored, since a tracing compiler would build in what they are computed from.
    is_ragged: bool  # whether the rows are anything other than documents of one length
    row_count: int = 0
    targets: Array | None = None
    target_count: int = 0
    indices: Mapping[str, Array] = field(default_factory=dict)
    extras: Mapping[str, Array] = field(default_factory=dict)  # the samples' own

    @classmethod
    def of(
        cls, samples: Sequence[Sample], context: Part = WHOLE, sequence: Part = WHOLE
    ) -> PackedTokens:
        kept = tuple(sample for sample in samples if len(sample.input_ids))
        lengths = tuple(length for sample in kept for length in sample.lengths)
        sharing = _sharing(kept)
        is_ragged = len(set(lengths)) > 1 or bool(sharing)
        bare = cls(kept, lengths, context, sequence, is_ragged, indices=sharing)
        indices = {
            **sharing,
            "input_ids": bare.cut([sample.input_ids for sample in samples]),
            "position_ids": bare.cut([sample.position_ids for sample in samples]),
        }
        names = dict.fromkeys(name for sample in kept for name in sample.extras)
        extras = {name: bare.cut([sample.extras[name] for sample in kept]) for name in names}
        packed = replace(bare, row_count=len(indices["input_ids"]), indices=indices, extras=extras)
        targets = [sample.targets for sample in samples if sample.targets is not None]
        return packed._with_targets(packed.cut(targets)) if targets else packed

    @property
    def document_count(self) -> int:
        """The number of documents, without those of fillers."""
        return sum(len(sample.lengths) for sample in self.samples if not sample.is_filler)

    @property
    def shares_rows(self) -> bool:
        """Whether some tokens of several documents have one row, copied only where tokens meet."""
        return "row_of_token" in self.indices

    def cut(self, values: Sequence[Array]) -> Array:
        """Concatenate per-token arrays, and return the values of this rank's rows."""
        rows = np.concatenate(values)
        if self.shares_rows:
            rows = rows[np.asarray(self.indices["token_of_row"])]
        mine = part_of(len(rows), self.context.size, self.context.rank)
        return np.asarray(rows[mine.start : mine.stop])

    def own(self, values: Array | Tensor) -> Array | Tensor:
        """Return this rank's part of per-row `values`, outside tensor-parallel regions."""
        rank, size = self.sequence
        count = values.shape[0] // size
        return values[rank * count : (rank + 1) * count] if size > 1 else values

    def document_of_token(self) -> Array:
        """Return the number of each token's document. All fillers share the last number."""
        numbers = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return numbers.clip(max=self.document_count)

    def _with_targets(self, targets: Array) -> PackedTokens:
        """Add the targets, and the indices that losses need."""
        rows = np.flatnonzero(targets != IGNORE)
        count = len(rows)
        if not count:  # one row still goes through the head, to keep the backward pass whole
            rows = np.zeros(1, np.int64)
        indices = {**self.indices, "target_rows": rows, "target_ids": targets[rows]}
        # For sums over documents, "documents" has the document of each token whose row is on this
        # rank. If rows are shared, "document_rows" has each of those tokens' row.
        if self.shares_rows:
            local = self.indices["row_of_token"] - self.context.rank * self.row_count
            is_here = (local >= 0) & (local < self.row_count)
            indices["documents"] = self.document_of_token()[is_here]
            indices["document_rows"] = local[is_here]
        else:
            indices["documents"] = self.cut([self.document_of_token()])
        return replace(self, targets=targets, target_count=count, indices=indices)


def _sharing(samples: Sequence[Sample]) -> dict[str, Array]:
    """Return the indices between tokens and all ranks' rows, if any sample shares rows."""
    if not any(sample.shared for sample in samples):
        return {}
    computed = np.arange(sum(len(sample.input_ids) for sample in samples))
    start = 0
    for sample in samples:
        prompt = start + np.arange(sample.shared)
        computed[np.cumsum(sample.lengths)[:-1, None] + prompt] = prompt
        start += len(sample.input_ids)
    token_of_row, row_of_token = np.unique(computed, return_inverse=True)
    return {"token_of_row": token_of_row, "row_of_token": row_of_token}
