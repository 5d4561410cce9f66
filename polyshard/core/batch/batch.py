"""A micro-batch: its real tokens laid end to end, described on the host.

Every rank of a replica holds the same description, so shapes need no messages, and the host never
has to ask the device for an index.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from polyshard.core import indices
from polyshard.core.attention.cache import Cache
from polyshard.core.attention.call import Bounds, Sequences
from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.parallel.context import Exchange
from polyshard.core.parallel.sharding import part_of
from polyshard.core.random import addressed

IGNORE = -100
BALANCE_LOSS = "balance_loss"


@dataclass(frozen=True)
class Sample:
    """One or more documents. A new one begins wherever the position fails to rise."""

    number: int  # its place in the step's batch, over all replicas; in generation, its cache slot
    input_ids: Array
    position_ids: Array
    targets: Array | None  # what each token should predict, or IGNORE
    source: Sample | None = None  # another sequence that this one attends to
    # [1 or queries, keys], true where a query may see a key. None if it may see all.
    mask: Array | None = None
    cross_mask: Array | None = None  # over the source's keys
    extent: int = 0  # in generation, the length of the text that these tokens are a chunk of
    columns: Array | None = None  # each token's place in a caller's row, if padding lies between
    # Of a pair of documents: their answers' log-probabilities under a reference model, and how many
    # first tokens of the second are not computed, since the first has them too.
    reference: Array | None = None
    shared: int = 0

    @classmethod
    def blank(cls, number: int, length: int) -> Sample:
        """Positions whose states come from elsewhere than token ids."""
        return cls(number, np.zeros(length, np.int64), np.arange(length), None)

    @property
    def lengths(self) -> list[int]:
        starts = np.flatnonzero(np.diff(self.position_ids) <= 0) + 1
        return [int(n) for n in np.diff(starts, prepend=0, append=len(self.input_ids))]

    @property
    def computed(self) -> Array:
        """For each token, the one that is computed in its place: itself, unless it is shared."""
        places = np.arange(len(self.input_ids))
        if self.shared:
            places[self.lengths[0] :][: self.shared] = np.arange(self.shared)
        return places

    @property
    def target_count(self) -> int:
        return 0 if self.targets is None else int((self.targets != IGNORE).sum())


class Objective(Protocol):
    """What training minimises: a sum over micro-batches, divided once by a count over the step."""

    @property
    def reports(self) -> tuple[str, ...]:
        """The names that it gives to `Batch.report`."""

    def count(self, samples: Sequence[Sample]) -> int:
        """What `samples` add to the divisor."""

    def loss(self, head: Any, hidden: Tensor, batch: Batch) -> Tensor:
        """The micro-batch's sum, as a scalar, from the `LMHead` and its input."""


class Report(NamedTuple):
    """A micro-batch's share of a named metric, which is an auxiliary loss if it has a weight."""

    name: str
    value: Tensor
    weight: float


class Balancing(NamedTuple):
    """Asks routers for their load and their balancing loss."""

    weight: float  # of that loss
    terms: int  # that it is a mean over: the step's documents times the layers with experts


@dataclass(frozen=True)
class Step:
    """What all micro-batches of one optimizer step share."""

    seed: int = 0
    number: int = 0
    objective: Objective | None = None  # for batches that have targets
    count: int = 1  # the objective's, over all micro-batches and replicas: the one divisor
    dropout: Literal["portable", "native", "off"] = "portable"
    one_backward: bool = False  # no graph is kept for a second, so a pass may reuse what it saved
    with_adapter: bool = True  # without it, a model with LoRA is its base
    balancing: Balancing | None = None

    @property
    def reports(self) -> tuple[str, ...]:
        """The names that it leads to in `Batch.report`."""
        names = tuple(self.objective.reports) if self.objective else ()
        return (*names, BALANCE_LOSS) if self.balancing else names


class Batch:
    """`wanted` names the tensor to compute, and `given` those that need not be computed.

    Under context parallelism, this rank has part `context[0]` of `context[1]` of the tokens.
    `samples`, `lengths` and `sequences` still describe them all, and the rest is of this rank's.
    Outside tensor-parallel regions, it has part `share[0]` of `share[1]` of those.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        step: Step,
        cache: Cache | None = None,
        given: Mapping[str, Tensor] | None = None,
        wanted: str = "output",
        share: tuple[int, int] = (0, 1),
        context: tuple[int, int] = (0, 1),
    ) -> None:
        self.samples = [sample for sample in samples if len(sample.input_ids)]
        self.step, self.cache, self.share, self.context = step, cache, share, context
        self.exchanges: dict[Hashable, Exchange] = {}  # kept for the layers that are alike
        self.reports: list[Report] = []
        # The tokens that each router gave to each expert. Recomputing a layer replaces its entry.
        self.loads: dict[str, Tensor] = {}
        self.given, self.wanted = dict(given or {}), wanted
        self.lengths = tuple(n for sample in self.samples for n in sample.lengths)
        if cache is None:
            self.sequences = Sequences(self.lengths, self.lengths)
        else:
            slots = [sample.number for sample in samples]
            self.sequences, self.cache_rows = cache.advance(slots, self.lengths)
        # Shared tokens have one row, which only attention spreads to each of their sequences.
        self.computed: Any = slice(None)  # the sequences' tokens that have a row
        self.spread: Array | None = None  # each token's row
        if any(sample.shared for sample in self.samples):
            starts = np.cumsum([0, *(len(sample.input_ids) for sample in self.samples)])
            places = [start + s.computed for start, s in zip(starts, self.samples, strict=False)]
            self.computed, self.spread = np.unique(np.concatenate(places), return_inverse=True)
        self.is_ragged = len(set(self.lengths)) > 1 or self.spread is not None
        self.has_gaps = any(sample.columns is not None for sample in self.samples)
        self.input_ids = self.rows([sample.input_ids for sample in samples])
        self.position_ids = self.rows([sample.position_ids for sample in samples])
        self.tokens = len(self.input_ids)
        targets = [sample.targets for sample in samples if sample.targets is not None]
        self.targets = self.rows(targets) if targets else None
        self.target_count = 0 if self.targets is None else int((self.targets != IGNORE).sum())
        sources = [sample.source for sample in self.samples if sample.source is not None]
        self.source = self.beside(sources) if sources else None

    def rows(self, values: Sequence[Array]) -> Array:
        """Of a value for each token of the sequences, in pieces, those of this rank's rows."""
        rows = np.asarray(np.concatenate(values)[self.computed])
        mine = part_of(len(rows), self.context[1], self.context[0])
        return rows[mine.start : mine.stop]

    def beside(self, samples: Sequence[Sample]) -> Batch:
        """Other sequences of this micro-batch, such as its sources."""
        other = Batch(samples, self.step, share=self.share)
        other.reports = self.reports
        return other

    def own(self, values: Array | Tensor) -> Array | Tensor:
        """Of one value for each token, those that this rank has outside tensor-parallel regions."""
        part, parts = self.share
        count = values.shape[0] // parts
        return values[part * count : (part + 1) * count] if parts > 1 else values

    def report(self, name: str, total: Tensor, weight: float = 0) -> None:
        """Log an fp32 scalar, and add `weight` times it to what is minimised.

        Like the loss, `total` is a sum over this micro-batch, is the same on all tensor-parallel
        ranks, and is divided by the step's count.
        """
        self.reports.append(Report(name, total * (1 / max(self.step.count, 1)), weight))

    @cached_property
    def target_rows(self) -> Array:
        """The tokens that have a target. With none, the first keeps the backward pass whole."""
        return np.flatnonzero(self.targets != IGNORE) if self.target_count else np.zeros(1, int)

    @cached_property
    def target_ids(self) -> Array:
        assert self.targets is not None
        ids: Array = self.targets[np.asarray(self.target_rows)]
        return ids

    @cached_property
    def last_rows(self) -> Array:
        """Each sequence's last token."""
        return np.asarray(np.cumsum(self.lengths) - 1)

    @cached_property
    def documents(self) -> Array:
        """The number of each token's sequence. Fillers come last, and share one number.

        A shared token is listed for both of its sequences, and `document_rows` has each one's row.
        """
        numbers = np.repeat(np.arange(len(self.lengths)), self.lengths)
        numbers = numbers.clip(max=self.document_count)
        return self.rows([numbers]) if self.spread is None else numbers[self._spread_here[1]]

    @cached_property
    def document_rows(self) -> Array:
        rows, is_here = self._spread_here
        return np.asarray(rows[is_here])

    @property
    def _spread_here(self) -> tuple[Array, Array]:
        rows = np.asarray(self.spread) - self.context[0] * self.tokens
        return rows, (rows >= 0) & (rows < self.tokens)

    @cached_property
    def document_count(self) -> int:
        return sum(len(sample.lengths) for sample in self.samples if sample.number >= 0)

    @property
    def extents(self) -> Array:
        """For each token, the position at which its document ends."""
        known = [sample.extent for sample in self.samples for _ in sample.lengths]
        positions = np.concatenate([sample.position_ids for sample in self.samples])
        ends = positions[np.asarray(self.last_rows)] + 1
        return self.rows([np.repeat(np.maximum(ends, known), self.lengths)])

    def stage(self, ops: Backend, like: Tensor) -> None:
        """Send every index that blocks read to the device, in one copy that does not block."""
        if isinstance(self.input_ids, indices.Staged):
            return
        batches = [self, self.source] if self.source else [self]
        names = [(batch, name) for batch in batches for name in ("input_ids", "position_ids")]
        names += [(self, "target_rows"), (self, "target_ids")] * (self.targets is not None)
        names += [(self, "cache_rows"), (self, "last_rows")] * (self.cache is not None)
        names += [(self, "computed"), (self, "spread")] * (self.spread is not None)
        if self.step.balancing:
            names += [(self, "documents"), *[(self, "document_rows")] * (self.spread is not None)]
        arrays = [getattr(*name).astype(np.int64, copy=False) for name in names]
        arrays += [array for batch in batches if ops.on_gpu for array in batch.sequences.bounds()]
        staged = iter(indices.stage(ops, arrays, like))
        for batch, name in names:
            setattr(batch, name, next(staged))
        for batch in batches if ops.on_gpu else ():  # no kernel on a CPU takes ragged sequences
            bounds = Bounds(next(staged), next(staged), next(staged))
            batch.sequences = replace(batch.sequences, staged=bounds)

    def window_masks(self, window: int) -> list[Array | None]:
        """Each document's mask, for a window in which the padding between its tokens counts."""
        masks: list[Array | None] = []
        for sample in self.samples:
            columns = np.arange(len(sample.input_ids)) if sample.columns is None else sample.columns
            for its in np.split(columns, np.cumsum(sample.lengths)[:-1]):
                masks.append(its[:, None] - its < window if its[-1] - its[0] >= window else None)
        return masks

    def pairs_within(self, window: int | None) -> int:
        """Count the pairs of tokens in one sequence, less those that a window keeps apart."""
        return sum(n * n - max(n - (window or n), 0) ** 2 for n in self.lengths)

    def pairs(self, other: Batch) -> int:
        """Count the pairs of a token here and one in the same sequence of `other`."""
        return sum(a * b for a, b in zip(self.lengths, other.lengths, strict=True))

    @cached_property
    def keys(self) -> Array:
        """The `addresses` of this rank's rows."""
        return self.rows([self.addresses])

    @cached_property
    def addresses(self) -> Array:
        """For each token of the sequences, a hash of (seed, step, sample, place in the sample)."""
        seed, step = self.step.seed, self.step.number
        return np.concatenate(
            [
                addressed.mix(addressed.key(seed, step, s.number), np.arange(len(s.input_ids)))
                for s in self.samples
            ]
        )


def shift(labels: Array) -> Array:
    """Targets from labels as transformers takes them: each token predicts the next one's label."""
    targets = np.full(labels.shape, IGNORE, np.int64)
    targets[..., :-1] = labels[..., 1:]
    return targets


def within_documents(targets: Array, position_ids: Array) -> Array:
    """One sample's targets, without those by which a document would predict the next."""
    kept = targets.copy()
    kept[:-1][np.diff(position_ids) <= 0] = IGNORE
    return kept
