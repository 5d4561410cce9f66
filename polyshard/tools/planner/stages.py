"""What one micro-batch costs each stage, from the costs of its blocks."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.pipeline.placement import Placement
from polyshard.tools.planner.costs import EP, TOUCHED, Cut, Workload

PP = EP + 1  # one more column than `Cost.work` has


class Stages(NamedTuple):
    """Each field has an entry for every stage, and means what it does in `Cost`."""

    work: Array
    kept: list[int]
    waiting: list[int]
    passing: list[int]


@functools.lru_cache(maxsize=None, typed=True)  # `recompute` may be True or 1
def stage_costs(
    work: Workload, placement: Placement, cut: Cut, samples: int, recompute: bool | int
) -> Stages:
    costs, routes = work.costs(cut, samples), placement.routes()
    recomputed, forwards = placement.recomputed(recompute), 1 + work.extra_forward_passes
    found = Stages(np.zeros([len(routes), 3, PP + 1]), [], [], [])
    for total, route in zip(found.work, routes, strict=True):
        kept, waiting, passing = 0, 0, 0
        for block in route.blocks:
            cost, again = costs[block.path], block.path in recomputed
            if has_backward := block.path in route.differentiated or not block.shape:
                kept += cost.output if again else cost.kept
            waiting += cost.waiting
            # A pass also holds what was not kept for it, and its weights' gradients.
            own = cost.kept * (again or not has_backward) + work.item * cost.trainable_size
            passing = max(passing, cost.passing + own)
            twin = work.twins.get(block.path, block.path)
            total += _work(work, cut, samples, twin, bool(block.cost), has_backward, again)
        sent_on = [] if route is routes[-1] else route.leaving
        sent_back = route.with_gradients(route.entering)
        total[0, PP] = forwards * sum(costs[x.block.path].outputs[x.name] for x in sent_on)
        total[1, PP] = sum(costs[x.block.path].outputs[x.name] for x in sent_back)
        for column, size in zip(found[1:], (kept, waiting, passing), strict=True):
            column.append(size)
    return found


@functools.cache
def _work(
    work: Workload, cut: Cut, samples: int, path: str, multiplies: bool, trains: bool, again: bool
) -> Array:
    """A block's, with its reference pass, its recomputation and the traffic of its weights."""
    cost, total = work.costs(cut, samples)[path], np.zeros([3, PP + 1])
    total[:, :PP] = cost.work
    total[:2, TOUCHED] += np.array([1, trains]) * multiplies * work.item * cost.size
    for p in cost.parameters:  # a gradient is written, read, and added to its fp32 sum
        if p.trainable:
            total[2, TOUCHED] += (8 if work.sums_in_matmul(p) else 2 * work.item + 8) * p.size
    total[:2] += np.outer([work.extra_forward_passes, again], total[0])
    return total
