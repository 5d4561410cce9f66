"""The cost of the answers that a model writes before a step, each taken to be of full length."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from polyshard.core.attention.pages import pages_for
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.cache import SOURCE, Cache
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.kernels.paged import PAGE
from polyshard.core.nn.recurrent import state_bytes
from polyshard.core.parallel.layout import Layout
from polyshard.core.pipeline.placement import Placement
from polyshard.core.pipeline.stage import Stage
from polyshard.core.shapes.backend import shape_mesh
from polyshard.generation.decoding import default_batch_size
from polyshard.tools.planner.costs import Workload


class TokenCost(NamedTuple):
    """The cost of one token to a block, or to the blocks of a pipeline rank."""

    flops: float
    sent: float  # bytes, along tp
    weights: int  # the bytes that a pass reads and dequantises, however many tokens it has
    temporary: int  # the most bytes that a pass needs, as for a dequantised matrix
    cached: Counter[int | str | None]  # bytes, by the kind of the cache's table
    state: int  # the bytes that recurrent layers keep for a sequence of any length
    shared_as: tuple[str, ...] = ()  # the name of what it caches, if other blocks use that too


@dataclass(frozen=True)
class Sampling:
    """One replica's sampling for a batch of `samples`, as one of its pipeline ranks sees it."""

    work: Workload
    placement: Placement
    tp: int
    samples: int
    rank: int

    @functools.cached_property
    def cost(self) -> TokenCost:
        costs = _token_costs(self.work, self.tp)
        blocks = itertools.chain(*self.placement.stages_of(self.rank))
        own = [costs[block.path] for block in blocks]
        flops, sent, weights, temporary, cached, state, _ = zip(*own, strict=True)
        return TokenCost(
            sum(flops), sum(sent), sum(weights), max(temporary), sum(cached, Counter()), sum(state)
        )

    @functools.cached_property
    def held(self) -> Counter[int | str | None]:
        """The bytes that it caches for a token. Each stage holds shared keys and values once."""
        costs, held = _token_costs(self.work, self.tp), {}
        for i, stage in enumerate(self.placement.stages_of(self.rank)):
            for block in stage:
                cost = costs[block.path]
                held[i, cost.shared_as or block.path] = cost.cached
        return sum(held.values(), Counter())

    @property
    def answers(self) -> int:
        return math.ceil(self.samples * self.work.answers.per_sample)

    @property
    def running(self) -> int:
        """The number of answers that are written at a time."""
        return min(self.answers, default_batch_size(self.work.on_gpu, len(self.placement.stages)))

    @property
    def passes(self) -> int:
        """The number of passes. Each stage of a pipeline works on its own share of the answers."""
        lanes = min(self.running, len(self.placement.stages))
        return math.ceil(self.answers / self.running) * self.work.answers.length * lanes

    @property
    def tokens(self) -> int:
        """The tokens that are computed. A prompt is computed once for all its answers."""
        prompts = self._prompts_of(self.answers)
        return prompts * self.work.prompt_length + self.answers * self.work.answers.length

    @property
    def flops(self) -> float:
        return self.tokens * self.cost.flops

    @property
    def sent(self) -> float:
        """The bytes that it sends along tp."""
        return self.tokens * self.cost.sent

    @property
    def cache(self) -> int:
        """The most bytes of keys, values and states. A prompt's answers share its whole pages."""
        prompt, answer = self.work.prompt_length, self.work.answers.length
        opening = 1 if self.work.sample.source else prompt
        total = self.cost.state * (self._prompts_of(self.running) + self.running)
        for kind, size in self.held.items():
            shared, own = pages_for(opening), pages_for(opening % PAGE + answer - 1)
            if kind == SOURCE:
                shared, own = pages_for(prompt), 0
            elif isinstance(kind, int):  # a window
                own = min(own, pages_for(kind) + 1)
            total += size * PAGE * (self._prompts_of(self.running) * shared + self.running * own)
        return total

    @property
    def read(self) -> float:
        """The bytes that it reads: the weights in each pass, and a text's cache for each token."""
        prompt, answer = self.work.prompt_length, self.work.answers.length
        mean = answer / 2 + (0 if self.work.sample.source else prompt)
        seen = sum(
            size * (prompt if kind == SOURCE else min(mean, int(kind or mean)))
            for kind, size in self.cost.cached.items()
        )
        seen += 2 * self.cost.state  # which is written too
        return self.passes * self.cost.weights + self.answers * answer * seen

    def _prompts_of(self, answers: int) -> int:
        return math.ceil(answers / max(1, self.work.answers.per_sample))


sampling_of = functools.cache(Sampling)


@functools.cache
def _token_costs(work: Workload, tp: int) -> dict[str, TokenCost]:
    """Prefill one token on the shape backend, and return each block's cost, by its path."""
    mesh = shape_mesh(Layout(tp=tp), 0, "cuda" if work.on_gpu else "cpu", work.is_fused)
    mesh = replace(mesh, precision=work.train.precision)
    model = Stage(mesh, Placement(work.blocks, 1, frozen=work.frozen))
    ops, like, cache = model.ops, model.some_weight(), Cache(model.ops)
    token = Sample.blank(0, 1)
    token = replace(token, targets=None, source=token if work.sample.source else None)
    prefill = None if work.traits.against_cache else cache.prefill([0], [1])
    batch = Batch.of([token], Step(dropout="off"), cache=prefill).staged(ops, like)
    tensors, costs, ledger = {"batch": batch}, {}, like.ledger
    for block in model.blocks:
        cache.owners.clear()  # so that it caches what it reads, as it would first on its stage
        before, ledger.flops, ledger.sent = _cached(cache), 0, 0
        live, ledger.peak, ledger.made = ledger.live, 0, 0
        with ops.no_grad():
            tensors |= model.run_block(block, batch, tensors)
        read = model.declared([block]) if block.cost else []
        weights, temporary = sum(p.held_bytes(work.itemsize) for p in read), 0
        if any(p.sharding.in_nf4 for p in read):
            # One token's temporaries are nearly all dequantised matrices, each written and read.
            weights += 2 * (ledger.made - (ledger.live - live))
            temporary = ledger.peak - ledger.live
        state = state_bytes(model.module_of(block), work.itemsize)
        costs[block.path] = TokenCost(
            ledger.flops,
            ledger.sent,
            weights,
            temporary,
            _cached(cache) - before,
            state,
            tuple(cache.owners),
        )
    return costs


def _cached(cache: Cache) -> Counter[int | str | None]:
    """Return the bytes that each of the cache's tables holds for a token."""
    return Counter(
        {
            kind: sum(x.nbytes // x.shape[0] for layer in table.layers for x in layer.tensors)
            for kind, table in cache.tables.items()
        }
    )
