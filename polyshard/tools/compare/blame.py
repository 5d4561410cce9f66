"""Finding the layers that are at fault for the tensors that differ in one pass.

A layer is at fault if it got the same input as its twin in the other module, and its result
differs. `ours` is the reference, or side 0, and `theirs` is the candidate, or side 1.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.paths import leaf, parent
from polyshard.tools.compare.arrays import norm, tensor_error
from polyshard.tools.compare.following import Follower, Link, Twins
from polyshard.tools.compare.matching import Match, Matching
from polyshard.tools.compare.records import Call, Recording

# These settings change training even where they hardly change one pass.
_DECISIVE = ("eps", "momentum", "p", "dropout", "negative_slope", "approximate")
_ABSORBED = 1000  # a caller whose error is this many times smaller has made up for a difference


@dataclass(frozen=True)
class Difference:
    """One fault, with the layer at which it lies and a description."""

    ours: str | None  # the layer's path on each side
    theirs: str | None
    text: str
    twins: Twins | None = None


def differing_settings(matching: Matching, ours: str, theirs: str) -> dict[str, tuple[str, str]]:
    """Return the settings in which two layers differ, each with both values as text."""
    a, b = matching.ours.layers[ours].settings, matching.theirs.layers[theirs].settings
    texts = {key: (_text(a[key]), _text(b[key])) for key in a if key in b}
    return {key: pair for key, pair in texts.items() if pair[0] != pair[1] and "name" not in key}


def _text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


class Blame:
    """The analysis of one pass, which attributes its differences to layers."""

    def __init__(self, follower: Follower, matching: Matching) -> None:
        self.follower = follower
        self.matching = matching
        self.tolerance = follower.tolerance
        self.passes = follower.leader, follower.record
        self.twins = {twins.ours.index: twins for twins in follower.twins.values()}
        self.absorbed: list[str] = []  # layers whose callers make up for their difference

    def forward_differences(self) -> list[Difference]:
        """Return the forward pass's faults, in order of execution."""
        placed = list(self._unmatched())
        placed += self._forward([call for call, _ in placed])
        # A call ends before its caller, though the two may have the same `end`.
        return [each for _, each in sorted(placed, key=lambda p: (p[0].end, -p[0].index))]

    def backward_differences(self) -> list[Difference]:
        """Return the backward pass's faults. They mean something only if the forward has none."""
        found = []
        explained: set[int] = set()
        for call, each in sorted(self._backward(), key=lambda p: -p[0].index):
            if call.index not in explained:
                found.append(each)
            explained |= {outer.index for outer in self.passes[0].outward(call)}
        return found

    def hides_a_difference(self) -> bool:
        """Return whether a random layer, whose output was replaced, got unlike inputs.

        The forward pass may then agree in spite of a fault, and the backward pass differs at
        layers that are not to blame.
        """
        return any(t.is_excused and self._has_other_input(t) for t in self.twins.values())

    def _nearest_twins(self, side: int, call: Call) -> Twins:
        """Return the twins of `call`, or else those of its nearest caller that has a twin."""
        twins = (self.twins, self.follower.twins)[side]
        return next(twins[c.index] for c in self.passes[side].outward(call) if c.index in twins)

    def _calls_using(self, match: Match) -> list[Twins]:
        """Return the calls that use the matched weights, under any of their names."""
        holders = {}
        for side, names in enumerate((match.ours, match.theirs)):
            weights = self.matching.sides[side].weights
            owners = {weights[name].owner for name in names}
            for weight in weights.values():
                if weight.owner not in owners:
                    continue
                for call in self.passes[side].calls_of(weight.layer):
                    twins = self._nearest_twins(side, call)
                    holders[twins.ours.index] = twins
        return [holders[index] for index in sorted(holders)]

    def _unmatched(self) -> Iterator[tuple[Call, Difference]]:
        for side, role in enumerate(("candidate", "reference")):
            for name in self.matching.unmatched(side):
                weight = self.matching.sides[side].weights[name]
                if weight.is_buffer and not leaf(name).startswith("running_"):
                    continue  # such as a mask, which the other side may compute as it goes
                call = self.passes[side].calls_of(weight.layer)[0]
                twins = self._nearest_twins(side, call)
                paths = [None, weight.layer] if side else [weight.layer, None]
                if (twins.ours, twins.theirs)[side].path == weight.layer:
                    paths = [twins.ours.path, twins.theirs.path]
                text = f"the {role} has no weight that matches {name} {list(weight.values.shape)}"
                yield twins.ours if side else call, Difference(paths[0], paths[1], text)

    def _forward(self, unmatched: list[Call]) -> Iterator[tuple[Call, Difference]]:
        if self.follower.failure:
            for call in self.passes[1].calls:
                if call.error:
                    text = f"the candidate's {call.path or 'model'} raises {call.error}"
                    yield _difference_at(self._nearest_twins(1, call), text)
        # The callers of a faulty layer are bound to differ too.
        explained = {each.index for call in unmatched for each in self.passes[0].outward(call)}
        for _, twins in sorted(self.twins.items(), reverse=True):
            has_other_input = self._has_other_input(twins)
            is_guess = has_other_input and twins.ours.path in self.matching.weightless[0]
            if is_guess or "output" not in twins.theirs.values:
                continue
            can_be_blamed = not (has_other_input or twins.ours.index in explained)
            text = self._output_fault(twins) if can_be_blamed else ""
            if text:
                explained |= {call.index for call in self.passes[0].outward(twins.ours)}
                yield _difference_at(twins, text)
            elif self._has_decisive_setting(twins):
                error = twins.error("output")
                yield _difference_at(
                    twins, f"a setting differs; the error of its output is {error:.1e}"
                )
        if self.twins[0].error("output") <= self.tolerance and not self.follower.failure:
            for match, error in self._weight_errors(of_buffers=True):
                text = f"the pass leaves {'+'.join(match.ours)} different by {error:.1e}"
                yield _difference_at(self._calls_using(match)[0], text)

    def _children_with_other_input(self, twins: Twins) -> list[Twins]:
        """Return the layers called by `twins` whose inputs differ between the two sides."""
        inner = (t for t in self.follower.twins.values() if t.error("input") > self.tolerance)
        return [t for t in inner if t is not twins and self.follower.scope(t.theirs) is twins]

    def _has_other_input(self, twins: Twins) -> bool:
        """Return whether a layer's inputs differ between the two sides in a way that matters.

        A mask in a different convention does not matter, which an inner layer shows by agreeing.
        """
        errors = [link.error for link in twins.links["input"].values()]
        if twins.ours.caller is None or max(errors, default=0) <= self.tolerance:
            return False
        inner = self._children_with_other_input(twins) if errors[0] <= self.tolerance else []
        return not inner or inner[0].error("output") > self.tolerance

    def _output_fault(self, twins: Twins) -> str:
        """Describe how a layer's output differs, or return "" if it is not at fault."""
        ours, theirs = twins.ours.values["output"], twins.theirs.values["output"]
        if twins.ours.caller is None and len(ours) != len(theirs):
            return f"it returns {len(ours)} tensor(s), and the candidate {len(theirs)}"
        if (error := twins.error("output")) <= self.tolerance:
            return ""
        if twins.ours.caller is not None and not self._is_surely_twin(twins):
            scope = self.follower.scope(twins.theirs)
            if scope.links["output"] and scope.error("output") <= min(
                error / _ABSORBED, self.tolerance
            ):
                self.absorbed.append(twins.ours.path)
                return ""
        text = _describe(twins, "output", self.tolerance)
        for child in self._children_with_other_input(twins):
            if child.error("output") > self.tolerance:
                given = _describe(child, "input", self.tolerance)
                return f"{text}; the difference begins before {child.ours.path}: {given}"
        return text

    def _is_surely_twin(self, twins: Twins) -> bool:
        """Return whether two calls surely do the same work.

        Otherwise the two may divide the same work differently between themselves and their callers.
        """
        is_leaf = all(call.end == call.index + 1 for call in (twins.ours, twins.theirs))
        has_weights = twins.ours.path not in self.matching.weightless[0]
        is_named = self.matching.paths.get(twins.theirs.path) == twins.ours.path
        return is_leaf and is_named and (has_weights or not leaf(twins.ours.path).isdecimal())

    def _has_decisive_setting(self, twins: Twins) -> bool:
        """Return whether two layers of the same sort differ in one of the `_DECISIVE` settings."""
        paths = twins.ours.path, twins.theirs.path
        a, b = (side.layers[path] for side, path in zip(self.matching.sides, paths, strict=True))
        is_alike = a.kind == b.kind or paths[0] not in self.matching.weightless[0]
        differing = differing_settings(self.matching, *paths)
        numbers = (k for k in differing if isinstance(a.settings[k], str) == (k == "approximate"))
        return is_alike and any(key in _DECISIVE for key in numbers)

    def _backward(self) -> Iterator[tuple[Call, Difference]]:
        weights = list(self._weight_errors(of_buffers=False))
        if not weights and not self._input_grad_fault(self.twins[0]):
            return  # gradients in between may differ harmlessly, as at a tie in a max pool
        for twins in self.twins.values():
            if self._has_other_output_grad(twins):
                continue
            if text := self._input_grad_fault(twins):
                yield _difference_at(
                    twins, f"in the backward pass, the gradient of its input {text}"
                )
        for match, error in weights:
            holders = self._calls_using(match)
            twins = next((t for t in holders if self._has_other_output_grad(t)), holders[0])
            while twins.ours.caller is not None and self._has_other_output_grad(twins):
                twins = self.follower.scope(twins.theirs)
            text = f"the gradient of {'+'.join(match.ours)} differs by {error:.1e}"
            yield _difference_at(twins, f"in the backward pass, {text}{self._frozen_note(match)}")

    def _has_other_output_grad(self, twins: Twins) -> bool:
        """Return whether the gradients of all of a layer's outputs differ between the sides.

        One is not enough: an output may feed another, and then part of its gradient is the layer's
        own work.
        """
        errors = [error for _, error in twins.grad_errors("output")]
        return bool(errors) and all(error is None or error > self.tolerance for error in errors)

    def _input_grad_fault(self, twins: Twins) -> str:
        for link, error in twins.grad_errors("input"):
            if error is not None and error > self.tolerance:
                return f"differs by {error:.1e}"
            # Frameworks disagree on whether a mask or a target has a gradient at all.
            inputs = twins.ours.values["input"]
            x = inputs[link.key]
            is_label = ((x == x.round()) | ((x > 0) & (x < 1))).all()
            if error is None and (link.key == next(iter(inputs)) or not is_label):
                has_ours = twins.ours.grads["input"][link.key] is not None
                which = f"{link.key} " if len(inputs) > 1 else ""
                return f"{which}is missing in the {'candidate' if has_ours else 'reference'}"
        return ""

    def _frozen_note(self, match: Match) -> str:
        for side, role in enumerate(("reference", "candidate")):
            weights = self.matching.sides[side].weights
            owner = weights[(match.ours, match.theirs)[side][0]].owner
            if owner not in self.passes[side].grads:
                return f"; the {role} gives it none, as if it were frozen"
        return ""

    def _weight_errors(self, of_buffers: bool) -> Iterator[tuple[Match, float]]:
        """Yield the matches whose gradients differ, or whose buffers do after the pass."""
        matching = self.matching

        def read(side: int, name: str) -> Array:
            recording: Recording = matching.sides[side]
            weight = recording.weights[name]
            record = self.passes[side]
            values = (record.grads | record.buffers).get(weight.owner)
            if values is None or weight.is_buffer != of_buffers:
                return weight.values if of_buffers else np.zeros_like(weight.values)
            return weight.oriented(values)

        matches = [m for m in matching.matches if _is_buffer(matching, m) == of_buffers]
        wholes = (match.gather(partial(read, 0), 0) for match in matches)
        sizes = [norm(whole) if whole.dtype.kind == "f" else 0 for whole in wholes]
        largest: dict[str, float] = {}
        for match, size in zip(matches, sizes, strict=True):
            largest[parent(match.ours[0])] = max(size, largest.get(parent(match.ours[0]), 0))
        variances_differ = matching.ours.has_biased_variance != matching.theirs.has_biased_variance
        for match in matches:
            if leaf(match.ours[0]) == "running_var" and variances_differ:
                continue
            # A gradient that should be zero, like that of a bias before a norm, is all rounding.
            floor = max(largest[parent(match.ours[0])], 0.01 * float(np.median(sizes)))
            ours, theirs = (match.gather(partial(read, side), side) for side in (0, 1))
            error = tensor_error(ours, theirs, floor)
            if error > self.tolerance and not any(t.is_excused for t in self._calls_using(match)):
                yield match, error


def _is_buffer(matching: Matching, match: Match) -> bool:
    pairs = zip(matching.sides, (match.ours, match.theirs), strict=True)
    return all(side.weights[names[0]].is_buffer for side, names in pairs)


def _difference_at(twins: Twins, text: str) -> tuple[Call, Difference]:
    return twins.ours, Difference(twins.ours.path, twins.theirs.path, text, twins)


def _describe(twins: Twins, side: str, tolerance: float) -> str:
    links: dict[str, Link] = twins.links[side]
    key, link = next(pair for pair in links.items() if pair[1].error > tolerance)
    ours, theirs = twins.ours.values[side][link.key], twins.theirs.values[side][key]
    what = f"its {side} {link.key}" if len(links) > 1 else f"its {side}"
    if ours.shape != theirs.shape:
        return f"{what} has the shape {list(ours.shape)}, and the candidate's {list(theirs.shape)}"
    if not np.isfinite(link.error):
        return f"{what} has NaN or infinity on one side only"
    return f"{what} differs by {link.error:.1e}"
