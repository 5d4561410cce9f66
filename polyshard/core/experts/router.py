"""The router, which chooses each token's experts and weighs them. It computes in fp32."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeAlias

from polyshard.core.backend import Shape, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.experts.balancing import report_balance
from polyshard.core.nn.layers import Projection
from polyshard.core.nn.module import Container
from polyshard.core.parallel import mappings
from polyshard.core.parallel.mesh import Mesh

_EXCLUDED = -1e30  # added to the scores outside the best groups

Contest: TypeAlias = tuple[Tensor, int]  # scores, and how many in each row were taken


@dataclass(frozen=True)
class Routing:
    """The rule by which a router chooses and weighs experts."""

    experts: int
    chosen: int  # for each token
    sigmoid: bool = False  # whether the scores are sigmoids of the logits instead of their softmax
    least_sum: float | None = 0.0  # the chosen scores are divided by their sum, unless this is None
    gain: float = 1.0  # and then multiplied by this
    # The experts form `groups`, each ranked by its best two, and come from the `best_groups`.
    groups: int = 1
    best_groups: int = 1
    # The path and shape of a buffer that is added to the scores for choosing, but not for weighing.
    bias: tuple[str, Shape] | None = None
    biases_logits: bool = False  # whether the router's projection has a bias, which trains
    in_fp32: bool = False  # whether the router's matrix is, whatever the model's precision
    is_linear: bool = False  # whether transformers has that matrix in a linear layer, as PEFT sees


class Router(Projection):
    """A router. Every tensor-parallel rank holds it whole, and all make the same choices."""

    is_inside = False

    def __init__(self, mesh: Mesh, width: int, routing: Routing, std: float) -> None:
        super().__init__(mesh)
        self.routing, shape = routing, (routing.experts, width)
        self.observer: Callable[[Tensor, list[Contest]], None] | None = None  # of its choices
        self.weight = self.declare_copy("weight", shape, std=std, in_fp32=routing.in_fp32)
        self.bias = self.declare_copy("bias", shape[:1], std=std) if routing.biases_logits else None
        if routing.bias:
            owner: Any = self
            parent, _, leaf = routing.bias[0].rpartition(".")
            if parent:
                setattr(self, parent, owner := Container(mesh))
            bias = owner.declare_copy(leaf, routing.bias[1], in_fp32=True, is_buffer=True)
            setattr(owner, leaf, bias)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the weights and the numbers of each token's experts, both as [tokens, chosen]."""
        ops, routing = self.ops, self.routing
        with ops.no_autocast(x):
            weight = self.weight if self.shardings["weight"].in_nf4 else ops.widen(self.weight)
            logits = ops.widen(self.project(ops.widen(x), weight))
        if self.bias is not None:
            logits = logits + ops.widen(self.bias)
        logits = mappings.enter(self.mesh, logits)
        scores = ops.sigmoid(logits) if routing.sigmoid else ops.softmax(logits)
        with ops.no_grad():
            chosen = self._choose(ops.detach(logits), ops.detach(scores))
        if batch.step.balancing:
            probs = scores / self._sum(scores, 1e-20) if routing.sigmoid else scores
            report_balance(self.mesh, self.bound_path, probs, chosen, batch)
        cells = ops.arange(chosen.shape[0], chosen).reshape([-1, 1]) * routing.experts + chosen
        weights = ops.take_rows(scores.reshape([-1, 1]), cells.reshape([-1]))
        weights = weights.reshape(list(chosen.shape))
        if routing.least_sum is not None:
            weights = weights / self._sum(weights, routing.least_sum)
        return weights if routing.gain == 1 else weights * routing.gain, chosen

    def _choose(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Return each token's experts. In a tie, the lower number wins on every backend."""
        ops, routing, contests = self.ops, self.routing, []
        if routing.bias:
            scores = scores + ops.cast(attrgetter(routing.bias[0])(self), scores).reshape([1, -1])
        elif routing.best_groups == routing.groups:
            scores = logits  # which have the same order, and do not underflow
        if routing.best_groups < routing.groups:
            members = scores.reshape([scores.shape[0] * routing.groups, -1])
            merits = ops.sum(ops.sort(members)[:, :2], 1).reshape([-1, routing.groups])
            is_out = ops.argsort(ops.argsort(-merits)) >= routing.best_groups
            members = members + ops.cast(is_out, scores).reshape([-1, 1]) * _EXCLUDED
            scores = members.reshape(list(scores.shape))
            contests.append((merits, routing.best_groups))
        chosen = ops.argsort(-scores)[:, : routing.chosen] * 1  # a dense copy
        if self.observer:
            self.observer(chosen, [*contests, (scores, routing.chosen)])
        return chosen

    def _sum(self, x: Tensor, least: float) -> Tensor:
        total = self.ops.sum(x, 1)
        return self.ops.relu(total - least) + least if least else total

    def extra_repr(self) -> str:
        return f"{self.routing.chosen} of {self.routing.experts}"
