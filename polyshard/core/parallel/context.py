"""Context parallelism: the exchange between a rank's share of the tokens and of attention.

Outside attention, each rank has an equal run of a micro-batch's tokens. For attention the ranks
exchange them in one all-to-all, as in DeepSpeed-Ulysses: each takes some of the heads, for all
tokens. If the heads do not divide by the ranks, several ranks form a team for the same heads. Each
member then takes a run of the queries, cut so that all have equal work, and the keys in its view.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polyshard.core.attention.call import Bounds, Sequences
from polyshard.core.backend import Array, Tensor
from polyshard.core.group import Group
from polyshard.core.indices import stage
from polyshard.core.parallel.mappings import all_to_all
from polyshard.core.parallel.sharding import divide


class Team(NamedTuple):
    """The heads that some neighbouring ranks compute together."""

    heads: range
    kv_heads: list[int]  # each serves equally many of `heads`, so one may be listed again


def teams_of(heads: int, kv_heads: int, ranks: int) -> list[Team]:
    """Divide the heads among the most teams whose number divides both heads and ranks."""
    shares, group = divide(heads, math.gcd(heads, ranks)), heads // kv_heads
    step = math.gcd(len(shares[0]), group)
    return [Team(share, [head // group for head in share[::step]]) for share in shares]


class Share(NamedTuple):
    """One team member's part of attention."""

    queries: range  # as places in the sequences, laid end to end
    keys: range
    query_rows: range  # the rows that those come from. They differ where a prompt is shared
    key_rows: range


def shares_of(
    lengths: Sequence[int], rows: Array, window: int | None, ranks: int, causal: bool = True
) -> list[Share]:
    """Divide the queries among a team's ranks, by equal work and with at least one for each.

    `rows` has the row of each token. Unless attention is `causal`, a query sees its whole document.
    """
    places = np.unique(rows, return_index=True)[1]  # the first of each row
    before = places - np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)[places]
    seen = np.minimum(before + 1, window or len(rows))
    after = 0 * before if causal else np.repeat(lengths, lengths)[places] - before - 1
    work, turns = (seen + after).cumsum(), np.arange(ranks)
    starts = np.searchsorted(work - (seen + after) / 2, work[-1] * turns / ranks)
    starts = np.minimum(np.maximum.accumulate(starts - turns), len(places) - ranks) + turns
    shares = []
    for start, stop in itertools.pairwise([*starts.tolist(), len(places)]):
        queries = range(places[start], places[stop - 1] + 1)
        keys = range(queries.start + 1 - seen[start], queries.stop + after[stop - 1])
        first = rows[keys.start : keys.stop].min()
        shares.append(
            Share(queries, keys, range(start, stop), range(first, stop + after[stop - 1]))
        )
    return shares


class Exchange:
    """One micro-batch's messages, worked out once for all layers of the same heads and window."""

    def __init__(
        self,
        cp: Group,
        teams: Sequence[Team],
        lengths: Sequence[int],
        rows: Array,
        window: int | None,
        like: Tensor,
        causal: bool = True,
    ) -> None:
        self.cp, self.ops, self.teams = cp, cp.backend, teams
        shares = shares_of(lengths, rows, window, cp.size // len(teams), causal)
        peers = list(itertools.product(teams, shares))
        self.team, self.share = team, share = peers[cp.rank]
        held = divide(shares[-1].query_rows.stop, cp.size)

        leaving = [self._cells(held[cp.rank], *peer) for peer in peers]
        self._sent = [len(cells) for cells in leaving]
        self._returned = [len(_common(share.query_rows, each)) for each in held]
        self._collected = [len(_common(its.query_rows, held[cp.rank])) for _, its in peers]
        self._received, order = self._arrival(held, rows)

        self.parts = _parts(lengths, share)
        queries, keys = (tuple(len(part[i]) for part in self.parts.values()) for i in (0, 1))
        own = rows[share.queries.start : share.queries.stop]
        kept = np.unique(own, return_index=True)[1][-len(share.query_rows) :]
        arrays = [np.concatenate(leaving), order, kept, *Sequences(queries, keys).bounds()]
        self._leaving, self._order, self._kept, *bounds = stage(self.ops, arrays, like)
        self.sequences = Sequences(queries, keys, causal, staged=Bounds(*bounds))
        self._counts = [len(share.queries) * len(team.heads)]
        self._counts += [len(share.keys) * len(team.kv_heads)] * 2

    def scatter(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Exchange this rank's q, k and v, each [tokens, heads, dim], for those of its share.

        One message carries all three. Several might meet in another order in the backward pass.
        """
        ops, dim, share = self.ops, q.shape[-1], self.share
        cells = ops.take_rows(ops.concat([q, k, v], 1).reshape([-1, dim]), self._leaving.tensor)
        cells = all_to_all(self.cp, cells, self._sent, self._received)
        parts = ops.split(ops.take_rows(cells, self._order.tensor), self._counts, 0)
        spans = share.queries, share.keys, share.keys
        return [x.reshape([len(span), -1, dim]) for x, span in zip(parts, spans, strict=True)]

    def combine(self, y: Tensor) -> Tensor:
        """Exchange the output of this rank's share for that of its tokens, [tokens, features]."""
        ops, width = self.ops, y.shape[1]
        if len(self._kept) < y.shape[0]:
            y = ops.take_rows(y, self._kept.tensor)
        y = all_to_all(self.cp, y, self._returned, self._collected)
        by_team = y.reshape([len(self.teams), -1, width])
        return ops.permute(by_team, [1, 0, 2]).reshape([-1, len(self.teams) * width])

    def _cells(self, held: range, team: Team, share: Share) -> Array:
        """Return the flat indices that a peer needs of [held rows, heads of q, k and v]."""
        heads, kv_heads = self.teams[-1].heads.stop, self.teams[-1].kv_heads[-1] + 1
        kv = [heads + offset + head for offset in (0, kv_heads) for head in team.kv_heads]
        blocks = (
            (_common(wanted, held) - held.start)[:, None] * (heads + 2 * kv_heads) + columns
            for wanted, columns in ((share.query_rows, team.heads), (share.key_rows, kv))
        )
        return np.concatenate([block.reshape(-1) for block in blocks])

    def _arrival(self, held: Sequence[range], rows: Array) -> tuple[list[int], Array]:
        """Return the number of cells from each rank, and their order as q, k and v."""
        share, heads, kv_heads = self.share, len(self.team.heads), len(self.team.kv_heads)
        edges, query_at, key_at = [0], [], []
        for each in held:
            queries, keys = (len(_common(x, each)) for x in (share.query_rows, share.key_rows))
            query_at.append(edges[-1] + np.arange(queries) * heads)
            key_at.append(edges[-1] + queries * heads + np.arange(keys) * 2 * kv_heads)
            edges.append(edges[-1] + queries * heads + keys * 2 * kv_heads)
        # A shared token whose row another member has gets any query, since its output is dropped.
        own = (rows[share.queries.start : share.queries.stop] - share.query_rows.start).clip(0)
        seen = rows[share.keys.start : share.keys.stop] - share.key_rows.start
        q = np.concatenate(query_at)[own, None] + np.arange(heads)
        k = np.concatenate(key_at)[seen, None] + np.arange(kv_heads)
        return np.diff(edges).tolist(), np.concatenate([q, k, k + kv_heads], axis=None)


def _parts(lengths: Sequence[int], share: Share) -> dict[int, tuple[range, range]]:
    """Map the number of each sequence that a share reaches to its queries and keys within it."""
    parts = {}
    for i, (start, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(lengths)])):
        if start < share.queries.stop and stop > share.queries.start:
            queries, keys = (
                range(max(span.start, start) - start, min(span.stop, stop) - start)
                for span in (share.queries, share.keys)
            )
            parts[i] = queries, keys
    return parts


def _common(a: range, b: range) -> Array:
    return np.arange(max(a.start, b.start), min(a.stop, b.stop))
