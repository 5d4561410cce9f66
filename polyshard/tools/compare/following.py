"""A pass that follows a recorded one: it finds each call's twin there, and keeps in step with it.

A tensor that equals its twin's within the tolerance is given the twin's exact values. So rounding
neither grows with depth nor flips a ReLU, and each layer answers for its own error alone. A tensor
that comes out of random code is given them too, so that the layers after it can still be compared.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.paths import leaf
from polyshard.tools.compare.arrays import Arrangement, arrange, pair_keys, tensor_error
from polyshard.tools.compare.matching import Matching
from polyshard.tools.compare.records import Call, Pass
from polyshard.tools.compare.subject import Subject
from polyshard.tools.compare.tracing import Tracer


@dataclass
class Link:
    """The comparison of one tensor of a call with the same tensor of the call's twin."""

    key: str  # the twin's
    arrangement: Arrangement | None
    error: float
    grad_error: float | None = None  # None until a gradient arrives


@dataclass
class Twins:
    """A call in the recorded pass, and the call in the following pass that corresponds to it."""

    ours: Call  # the recorded one
    theirs: Call
    is_excused: bool = False  # the code of both is random, so neither can be held to the other
    links: dict[str, dict[str, Link]] = field(default_factory=lambda: {"input": {}, "output": {}})

    def error(self, side: str) -> float:
        return max((link.error for link in self.links[side].values()), default=0)

    def grad_errors(self, side: str) -> Iterator[tuple[Link, float | None]]:
        """Yield each tensor that got a gradient, with its error, or None if only one side did."""
        for key, link in self.links[side].items():
            ours, theirs = self.ours.grads[side], self.theirs.grads[side]
            if link.key in ours and key in theirs:
                grads = [grad for grad in (ours[link.key], theirs[key]) if grad is not None]
                if any(grad.any() for grad in grads):
                    yield link, link.grad_error


class Follower(Tracer):
    """A tracer that compares each call with its twin in the recorded `leader` pass.

    If `matching` is None, the leader is a pass of this same module, so any difference is
    randomness.
    """

    def __init__(
        self,
        subject: Subject,
        in_place: Set[str] | None,
        random: Set[str],
        leader: Pass,
        matching: Matching | None,
        tolerance: float,
    ) -> None:
        super().__init__(subject, in_place, random)
        self.leader = leader
        self.matching = matching
        self.tolerance = tolerance
        self.twins: dict[int, Twins] = {}  # by the index of our own call
        self.free = dict(enumerate(leader.calls))  # the leader's calls that have no twin yet

    def scope(self, call: Call) -> Twins:
        """Return the twins of the nearest caller that has a twin, or those of the model itself."""
        callers = list(self.record.outward(call))[1:] or [call]
        return next(self.twins[each.index] for each in callers if each.index in self.twins)

    def observe(self, call: Call, side: str, tensors: dict[str, Tensor]) -> None:
        super().observe(call, side, tensors)
        if side == "input":
            twin = self._find_twin(call)
            if twin:
                self.twins[call.index] = Twins(twin, call)
        twins = self.twins.get(call.index)
        if twins is None or side not in twins.ours.values:
            return
        # An input is the work of the caller's code, and an output is the call's own.
        maker = self.scope(call) if side == "input" else twins
        before = twins.ours.index if side == "input" else maker.ours.end
        is_excused = self._excuse(maker, before) and (side == "output" or call.caller is not None)
        if side == "output" and not self.record.training and twins.error("input") > self.tolerance:
            is_excused = False  # or no pass would ever show what its caller got wrong
        for key, twin_key in pair_keys(twins.ours.values[side], tensors).items():
            ours, theirs = twins.ours.values[side][twin_key], call.values[side][key]
            link = twins.links[side][key] = Link(twin_key, *arrange(ours, theirs, self.tolerance))
            if call.caller is None and ours.size > 1:  # the model's own results have one layout
                link.error = tensor_error(ours, theirs)
            if link.error > self.tolerance and self.matching is None:
                maker.ours.is_random = is_excused = True
            if link.arrangement is None or ours.dtype.kind != theirs.dtype.kind:
                continue
            if link.error and (link.error <= self.tolerance or is_excused):
                call.values[side][key] = link.arrangement(ours)
                self.ops.overwrite(tensors[key], call.values[side][key])
                link.error = 0 if is_excused else link.error

    def observe_grad(self, call: Call, side: str, key: str, grad: Tensor) -> Tensor | None:
        super().observe_grad(call, side, key, grad)
        twins = self.twins.get(call.index)
        theirs = call.grads[side][key]
        if twins is None or theirs is None:
            return None
        link = twins.links[side].get(key)
        if link is None:
            return None
        ours = twins.ours.grads[side].get(link.key)
        if ours is None or link.arrangement is None:
            return None
        # Here an output's gradient is the work of the caller's code.
        maker = self.scope(call) if side == "output" else twins
        ours = link.arrangement(ours)
        link.grad_error = 0 if maker.is_excused else tensor_error(ours, theirs)
        return self.ops.tensor(ours, grad) if link.grad_error <= self.tolerance else None

    def noise(self, call: Call, shape: tuple[int, ...]) -> Array:
        twins = self.twins.get(call.index)
        if twins and twins.links["input"]:
            link = next(iter(twins.links["input"].values()))
            if link.arrangement:
                shape = twins.ours.values["input"][link.key].shape
                return link.arrangement(super().noise(twins.ours, shape))
        return np.random.default_rng([2, call.index]).random(shape, np.float32)

    def seed(self, key: str) -> int:
        twins = self.twins[0]
        link = twins.links["output"].get(key)
        return list(twins.ours.values["output"]).index(link.key) if link else super().seed(key)

    def random_sides(self, twins: Twins, before: float = math.inf) -> tuple[bool, bool]:
        """Return whether each side's code is random, counting inner layers that have no twin."""

        def is_random(record: Pass, call: Call, unpaired: Set[int]) -> bool:
            children = (child for child in record.children(call) if child.index in unpaired)
            return (
                call.is_random
                or call.drops
                or any(is_random(record, c, unpaired) for c in children)
            )

        ours = {index for index in self.free if index < before}
        theirs = set(range(len(self.record.calls))) - self.twins.keys()
        is_ours_random = is_random(self.leader, twins.ours, ours)
        is_theirs_random = is_random(self.record, twins.theirs, theirs)
        return is_ours_random, is_theirs_random

    def _excuse(self, twins: Twins, before: int) -> bool:
        """Mark the twins as excused if both are random, unless they share a dropout mask."""
        if not (twins.is_excused or (twins.ours.drops and twins.theirs.drops)):
            twins.is_excused = all(self.random_sides(twins, before))
        return twins.is_excused

    def _find_twin(self, call: Call) -> Call | None:
        """Return the leader's call that corresponds to `call`, if there is one."""
        matching = self.matching
        free = list(self.free.values())
        if matching is None or call.caller is None:
            return self._take([each for each in free if each.path == call.path])
        if matching.is_ignored(call.path):
            return None
        path = matching.paths.get(call.path)
        if call.path not in matching.weightless[1]:
            named = [each for each in free if each.path == path]  # several, if it is shared
            same_input = self._with_input_of(call, named) if len(named) > 1 else []
            return self._take(same_input or named)
        # A layer without weights is known by its input, for names and counts of those vary freely.
        free = [each for each in free if each.path in matching.weightless[0]]
        layer = self.subject.layers[call.path]
        layers = matching.ours.layers
        rate = layer.settings.get("p")  # dropout layers in a row may all have one input
        free.sort(key=lambda each: (each.path != path, layers[each.path].settings.get("p") != rate))
        alike = [each for each in free if layers[each.path].kind == layer.kind]
        twin = self._take(self._with_input_of(call, alike))
        twin = twin or self._take([each for each in alike if each.path == path])
        scope = self.scope(call)
        if call.drops and not (twin or scope.ours.is_random or scope.theirs.is_random):
            within = range(scope.ours.index, scope.ours.end)
            twin = self._take([each for each in alike if each.drops and each.index in within])
        if twin:
            return twin
        others = self._with_input_of(call, free) or [each for each in free if each.path == path]
        if not others:
            return None
        # One of another kind and name stays free, in case a better twin follows.
        is_named = others[0].path == path and not leaf(call.path).isdecimal()
        is_random = all(each.is_random or each.drops for each in (call, others[0]))
        return self._take(others) if is_named or is_random else others[0]

    def _take(self, calls: Sequence[Call]) -> Call | None:
        """Return the first of `calls`, if there is one, and mark it as paired."""
        return self.free.pop(calls[0].index) if calls else None

    def _with_input_of(self, call: Call, calls: Sequence[Call]) -> list[Call]:
        """Return a list of the first of `calls` that has the same first input as `call`, if any."""
        theirs = next(iter(call.values["input"].values()), None)
        if theirs is None:
            return []
        for each in calls:
            ours = next(iter(each.values["input"].values()), None)
            if ours is not None and arrange(ours, theirs, self.tolerance)[1] <= self.tolerance:
                return [each]
        return []
