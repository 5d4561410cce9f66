"""Context parallelism for a recurrent layer: each rank takes some of the heads, for all tokens.

A recurrence cannot begin in the middle of a document. So if the heads do not divide by the ranks,
the members of a team all repeat its work, and the first one's result counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from polyshard.core.backend import Tensor
from polyshard.core.group import Group
from polyshard.core.joining import joined
from polyshard.core.parallel.context import teams_of
from polyshard.core.parallel.mappings import all_to_all
from polyshard.core.parallel.sharding import divide


class PerHead(NamedTuple):
    """A run of features that has `width` of them for each head, or for each key head."""

    width: int = 1
    of_keys: bool = False


class HeadExchange:
    """The messages between this rank's share of some `rows`, and its team's share of the heads."""

    def __init__(self, cp: Group, heads: int, key_heads: int, rows: int) -> None:
        self.cp, self.ops, self.heads, self.key_heads = cp, cp.backend, heads, key_heads
        self.teams = teams_of(heads, key_heads, cp.size)
        self.members = cp.size // len(self.teams)
        self.team = self.teams[cp.rank // self.members]
        self._held = [len(each) for each in divide(rows, cp.size)]
        self._own = [self._held[cp.rank]] * cp.size

    def own(self, parameter: Tensor, parts: Sequence[PerHead]) -> Tensor:
        """Return this team's rows of a parameter, whose gradient the replicas then sum."""
        return joined(self.ops, self._by_team(parameter, parts, 0)[self.cp.rank // self.members], 0)

    def scatter(self, x: Tensor, parts: Sequence[PerHead]) -> Tensor:
        """Exchange [this rank's rows, features] for [all rows, this team's features]."""
        blocks = [joined(self.ops, each, 1) for each in self._by_team(x, parts, 1)]
        leaving = self.ops.concat([block for block in blocks for _ in range(self.members)], 0)
        return all_to_all(self.cp, leaving, self._own, self._held)

    def combine(self, y: Tensor) -> Tensor:
        """Exchange [all rows, this team's features] for [this rank's rows, features]."""
        rows, width = self._own[0], y.shape[1]
        arrived = all_to_all(self.cp, y, self._held, self._own)
        firsts = arrived.reshape([len(self.teams), -1, width])[:, :rows]
        return self.ops.permute(firsts, [1, 0, 2]).reshape([rows, -1])

    def _by_team(self, x: Tensor, parts: Sequence[PerHead], dim: int) -> list[list[Tensor]]:
        """Cut `x` along `dim`, and list the pieces that each team needs."""
        sizes: list[int] = []
        places: list[list[int]] = [[] for _ in self.teams]
        for part in parts:
            for i, team in enumerate(self.teams):
                places[i] += [len(sizes) + n for n in (team.kv_heads if part.of_keys else [i])]
            if part.of_keys:
                sizes += [part.width] * self.key_heads
            else:
                sizes += [part.width * len(team.heads) for team in self.teams]
        pieces = self.ops.split(x, sizes, dim)
        return [[pieces[place] for place in each] for each in places]
