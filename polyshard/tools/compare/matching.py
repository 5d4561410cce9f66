"""Matching the candidate's weights and layers to the reference's.

They are matched as the user's mapping says, then by name, and then in the order of execution.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.paths import is_within, join, leaf, parent
from polyshard.tools.compare.arrays import pair_keys
from polyshard.tools.compare.records import Recording

Group = list[str]  # the names of some weights of one layer


@dataclass(frozen=True)
class Match:
    """Weights that hold the same values. Several on one side are the rows of a fused one."""

    ours: Sequence[str]
    theirs: Sequence[str]
    is_transposed: bool
    shape: tuple[int, ...]  # of theirs, joined

    def gather(self, read: Callable[[str], Array], side: int) -> Array:
        """Return the values of one side's weights, joined and in the candidate's layout."""
        parts = [read(name) for name in (self.ours, self.theirs)[side]]
        whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if self.is_transposed and side == 0:
            whole = whole.T
        if whole.size != np.prod(self.shape):  # a buffer may grow during a pass
            return whole
        return whole.reshape(self.shape)


def known_names(side: Recording) -> set[str]:
    """Return the paths of a module's layers and weights, which `mapping` and `ignore` may use."""
    return {*side.layers, *side.weights, *map(parent, side.weights)}


class Matching:
    """The correspondence between the weights and layers of two modules.

    `ours`, or side 0, is the reference throughout. `theirs`, or side 1, is the candidate.
    """

    def __init__(
        self, ours: Recording, theirs: Recording, mapping: Mapping[str, str], ignore: Sequence[str]
    ) -> None:
        self.ours, self.theirs = ours, theirs
        self.mapping = mapping
        self.ignore = ignore
        self.sides = ours, theirs
        self.matches: list[Match] = []
        self.by_order: list[tuple[str, str]] = []
        self.left = [_in_order_of_execution(side) for side in self.sides]  # unmatched weights
        self.scopes = [("", "")]  # pairs of layers, within which weights are matched
        for our, their in mapping.items():
            if our in ours.weights or "+" in our + their or their.endswith(".T"):
                self._match_by_mapping(our, their)
            else:
                self.scopes.insert(0, (our, their))
        for our, their in self.scopes:
            self._match_by_name(our, their)
            while self._match_next_in_order(our, their):
                pass
        self.weightless = [
            {path for path in side.layers if not any(is_within(n, path) for n in side.weights)}
            - {path for path in side.layers if self.is_ignored(path)}
            for side in self.sides
        ]
        self.paths = self._match_layers()  # from theirs to ours

    def is_ignored(self, name: str) -> bool:
        return any(is_within(name, outer) for outer in self.ignore)

    def unmatched(self, side: int) -> list[str]:
        """Return one side's unmatched weights. A tied weight needs a match for only one name."""
        weights = self.sides[side].weights
        matched = {
            weights[n].owner for match in self.matches for n in (match.ours, match.theirs)[side]
        }
        names = (name for name in self.left[side] if weights[name].owner not in matched)
        return [n for n in names if not self.is_ignored(n) and leaf(n) != "num_batches_tracked"]

    def copies(self) -> Iterator[tuple[str, Array]]:
        """Yield the name of each matched weight of the candidate, with the reference's values."""
        for match in reversed(self.matches):  # of tied weights, the first has the last word
            whole = match.gather(lambda name: self.ours.weights[name].values, 0)
            rows = np.cumsum([len(self.theirs.weights[name].values) for name in match.theirs[:-1]])
            yield from zip(
                match.theirs, np.split(whole, rows) if len(rows) else [whole], strict=True
            )

    def _fit(self, ours: Group, theirs: Group, transpose: bool = False) -> Match | None:
        """Return the match of two groups of weights, or None if their shapes or types clash."""
        weights = [
            [s.weights[n] for n in g] for s, g in zip(self.sides, (ours, theirs), strict=True)
        ]
        a, b = (_joined_shape([weight.values.shape for weight in each]) for each in weights)
        if a is None or b is None or len({w.values.dtype.kind for e in weights for w in e}) > 1:
            return None
        if transpose:
            return Match(ours, theirs, is_transposed=True, shape=b) if a[::-1] == b else None
        layers = [s.layers[each[0].layer] for s, each in zip(self.sides, weights, strict=True)]
        is_raw = not all(layer.is_stock for layer in layers)
        a_long, b_long = ([size for size in shape if size > 1] for shape in (a, b))
        is_flat = 1 in (len(a), len(b)) and np.prod(a) == np.prod(b)  # as Paddle's LayerNorm is
        if a == b or (a_long == b_long and (is_raw or len(a) != len(b))) or is_flat:
            return Match(ours, theirs, is_transposed=False, shape=b)
        if is_raw and len(a) == 2 and a[::-1] == b:
            return Match(ours, theirs, is_transposed=True, shape=b)
        return None

    def _add(self, match: Match | None) -> None:
        if match:
            self.matches.append(match)
            for left, names in zip(self.left, (match.ours, match.theirs), strict=True):
                left[:] = [name for name in left if name not in names]

    def _left_in(self, side: int, outer: str) -> list[str]:
        """Return the unmatched weights in `outer`, except in layers that are mapped elsewhere."""
        inner = [s[side] for s in self.scopes if s[side] != outer and is_within(s[side], outer)]
        names = (name for name in self.left[side] if is_within(name, outer))
        return [name for name in names if not any(is_within(name, path) for path in inner)]

    def _groups(self, side: int, outer: str) -> list[Group]:
        return [list(group) for _, group in groupby(self._left_in(side, outer), parent)]

    def _matches(
        self, ours: list[Group], theirs: list[Group], transpose: bool = False
    ) -> list[Match]:
        """Match the weights of two layers, either of which may be in parts.

        The result is empty if their first weights do not fit.
        """
        sides = [[{leaf(name): name for name in group} for group in s] for s in (ours, theirs)]
        if any(part.keys() != parts[0].keys() for parts in sides for part in parts):
            return []
        matches: list[Match | None] = []
        for is_buffer in (False, True):
            keys = (
                [key for key, name in parts[0].items() if side.weights[name].is_buffer == is_buffer]
                for side, parts in zip(self.sides, sides, strict=True)
            )
            for their, our in pair_keys(*keys).items():
                names = [part[our] for part in sides[0]], [part[their] for part in sides[1]]
                if not is_buffer or our == their or matches:
                    matches.append(self._fit(*names, transpose))
        return [match for match in matches if match] if matches and matches[0] else []

    def _match_by_mapping(self, our: str, their: str) -> None:
        texts = our, their.removesuffix(".T")
        transpose = their.endswith(".T")
        sides = [
            [[n for n in left if name in (n, parent(n))] for name in text.split("+")]
            for left, text in zip(self.left, texts, strict=True)
        ]
        if not (matches := self._matches(sides[0], sides[1], transpose)):
            a, b = (
                " + ".join(str(list(s.weights[g[0]].values.shape)) if g else "none" for g in groups)
                for s, groups in zip(self.sides, sides, strict=True)
            )
            raise InputError(
                f"{our} is mapped to {their}, but their weights do not fit: {a} and {b}; map each "
                "weight once, to one of the same size"
            )
        for match in matches:
            self._add(match)

    def _match_by_name(self, our: str, their: str) -> None:
        theirs = set(self._left_in(1, their))
        for name in self._left_in(0, our):
            rest = name[len(our) :].lstrip(".")
            if join(their, rest) in theirs and self._is_numbered_alike(our, their, rest):
                self._add(self._fit([name], [join(their, rest)]))

    def _is_numbered_alike(self, our: str, their: str, rest: str) -> bool:
        """Return whether each container on the path `rest` numbers its weighted layers alike.

        A number in a name means little if one Sequential has a layer that the other lacks.
        """

        def numbers(side: Recording, outer: str) -> set[str]:
            names = (name for name in side.weights if is_within(name, outer))
            return {name[len(outer) :].lstrip(".").partition(".")[0] for name in names}

        parts = rest.split(".")
        outers = (".".join(parts[:i]) for i, part in enumerate(parts) if part.isdecimal())
        return all(
            numbers(self.ours, join(our, outer)) == numbers(self.theirs, join(their, outer))
            for outer in outers
        )

    def _match_next_in_order(self, our: str, their: str) -> bool:
        ours, theirs = self._groups(0, our), self._groups(1, their)
        for i, j in np.ndindex(len(ours), len(theirs)):
            for m, n in ((1, 1), (1, 3), (3, 1), (1, 2), (2, 1)):  # as in qkv and gate_up
                a, b = ours[i : i + m], theirs[j : j + n]
                matches = self._matches(a, b) if self._have_same_kind(a, b) else []
                if matches:
                    for match in matches:
                        self._add(match)
                    a_text, b_text = ("+".join(parent(g[0]) or g[0] for g in s) for s in (a, b))
                    if a_text != b_text:
                        self.by_order.append((a_text, b_text))
                    return True
        return False

    def _have_same_kind(self, ours: list[Group], theirs: list[Group]) -> bool:
        pairs = zip(self.sides, (ours, theirs), strict=True)
        layers = [side.layers[side.weights[g[0]].layer] for side, groups in pairs for g in groups]
        kinds = {layer.kind for layer in layers if layer.is_stock}
        return len({"linear" if kind == "multiheadattention" else kind for kind in kinds}) < 2

    def _match_layers(self) -> dict[str, str]:
        """Map the candidate's layers to the reference's: by matched weights, or else by name."""
        holders: list[dict[frozenset[int], list[str]]] = [{}, {}]
        for side, recording in enumerate(self.sides):
            held: dict[str, set[int]] = {}
            for i, match in enumerate(self.matches):
                names = (match.ours, match.theirs)[side]
                path = recording.weights[names[0]].layer
                while path:
                    if all(is_within(name, path) for name in names):
                        held.setdefault(path, set()).add(i)
                    path = parent(path)
            for path in sorted(held, key=len, reverse=True):
                holders[side].setdefault(frozenset(held[path]), []).append(path)
        paths = {"": ""}
        for matches, theirs in holders[1].items():
            paths |= pair_keys(holders[0].get(matches, ()), theirs)
        paths |= {their: our for our, their in self.mapping.items() if their in self.theirs.layers}
        weighted = [{path for each in side.values() for path in each} for side in holders]
        for path in self.theirs.layers:
            namesake = join(paths.get(parent(path), parent(path)), leaf(path))
            if path not in weighted[1] and namesake not in weighted[0]:
                paths.setdefault(path, namesake)
        return {t: o for t, o in paths.items() if o in self.ours.layers and not self.is_ignored(o)}


def _in_order_of_execution(side: Recording) -> list[str]:
    first = {w.layer: side.passes[0].calls_of(w.layer)[0].index for w in side.weights.values()}
    return sorted(side.weights, key=lambda name: first[side.weights[name].layer])


def _joined_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...] | None:
    if len(shapes) == 1:
        return shapes[0]
    is_stackable = all(shape and shape[1:] == shapes[0][1:] for shape in shapes)
    return (sum(shape[0] for shape in shapes), *shapes[0][1:]) if is_stackable else None
