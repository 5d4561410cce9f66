"""Picking tokens from logits, with addressed noise, so that all backends and layouts agree."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.random import addressed
from polyshard.generation.penalties import Draw, Penalizer
from polyshard.generation.settings import Generation
from polyshard.models.spec import Spec

__all__ = ["Draw", "Sampler"]

_RANKED_ON_CPU, _RANKED_ON_GPU = 1 << 19, 1 << 25  # the most scores that are ranked at once


class Sampler:
    """The rule of one generation for picking tokens, in a part for the host and one for the device.

    As in transformers, penalties come first, and then temperature, top-k, top-p and min-p.
    Log-probabilities are of the model's own logits, divided by `logprob_temperature`.
    """

    def __init__(
        self, ops: Backend, settings: Generation, spec: Spec, logprob_temperature: float = 1
    ) -> None:
        assert settings.is_greedy or settings.seed is not None
        self.ops, self.settings, self.logprob_temperature = ops, settings, logprob_temperature
        self.penalizer = Penalizer(settings.penalties, settings.ends(spec), spec.vocab_size)

    def inputs(self, draws: Sequence[Draw], rows: int) -> list[Array]:
        """Do the host's work for each draw's next token, padded to `rows`."""
        settings, arrays = self.settings, []
        if not settings.is_greedy:
            streams = np.zeros((rows, 1), np.uint64)
            for row, draw in enumerate(draws):
                streams[row] = addressed.key(settings.seed or 0, draw.stream, len(draw.text))
            arrays += [streams.view(np.int64), np.array([settings.temperature or 1.0])]
        if self.penalizer.has_edits:
            arrays += self.penalizer.edits(draws, rows)
        if self.penalizer.forces:
            arrays.append(self.penalizer.forced(draws, rows))
        return arrays

    def pick(self, logits: Tensor, *inputs: Tensor) -> Tensor:
        """Return each row's token and its log-probability under `logits`, as [rows, 2] in fp32.

        The token is -1 if the row is not finite, and the log-probability 0 unless it is asked for.
        The host does no work here, so a call can be captured.
        """
        ops, settings, given = self.ops, self.settings, iter(inputs)
        noise = () if settings.is_greedy else (next(given), next(given))
        tempered = logits
        if settings.logprobs and self.logprob_temperature != 1:
            tempered = ops.widen(logits) * (1 / self.logprob_temperature)
        tokens, is_finite, lse = ops.scan_logits(tempered, settings.logprobs)
        scores = logits
        if self.penalizer.has_edits:
            scores = _edited(ops, logits, next(given), next(given))
        if noise:
            streams, temperature = noise
            tokens = ops.gumbel_max(scores, streams, temperature, self._cutoff(scores, temperature))
        elif scores is not logits:
            tokens, _, _ = ops.scan_logits(scores, False)
        if self.penalizer.forces:
            forced = next(given)
            tokens = tokens + (forced - tokens) * ops.cast(forced >= 0, tokens)
        tokens = tokens * is_finite
        picks = ops.cast(tokens + is_finite - 1, ops.widen(logits[:1, :1]))
        if lse is None:
            return ops.concat([picks, ops.zeros(picks.shape, picks)], 1)
        return ops.concat([picks, ops.widen(_at(ops, tempered, tokens)) - lse], 1)

    def pick_for(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """Do both parts, for a row of `logits` for each draw."""
        inputs = self.inputs(draws, len(draws))
        return self.pick(logits, *map(self.ops.tensor, inputs))

    def _cutoff(self, scores: Tensor, temperature: Tensor) -> Tensor | None:
        """Return each row's lowest score that may be drawn, and how many that tie there may be."""
        ops, settings, (rows, width) = self.ops, self.settings, scores.shape
        top_k, top_p = min(settings.top_k or width, width), settings.top_p or 1
        if top_k == width and top_p == 1:
            if not settings.min_p:
                return None
            top_k = 0
        # Rows go in blocks, since top-p has several temporaries in fp64 for each ranked score.
        step = max(1, (_RANKED_ON_GPU if ops.on_gpu else _RANKED_ON_CPU) // (top_k or 1))
        blocks = [scores] if rows <= step else [scores[i : i + step] for i in range(0, rows, step)]
        parts = [_filtered(ops, x, temperature, top_k, top_p, settings.min_p) for x in blocks]
        return ops.concat(parts, 0) if len(parts) > 1 else parts[0]


def _filtered(
    ops: Backend, scores: Tensor, temperature: Tensor, top_k: int, top_p: float, min_p: float | None
) -> Tensor:
    """Return the floor and the quota of each row, as [rows, 2]. A `top_k` of 0 leaves only min-p.

    Top-k and min-p admit every tie. Top-p admits the first ones, as far as it needs them.
    """
    rows, width = scores.shape
    ranked = ops.cast(ops.top_values(scores, top_k or 1), temperature)
    floor, quota = ranked[:, -1:], ops.zeros([rows, 1], ranked) + width
    if top_p < 1:
        floor, quota = _nucleus(ops, scores, ranked, temperature, top_p)
    if min_p:
        least = ranked[:, :1] + temperature * math.log(min_p)
        quota = quota + ops.cast(least > floor, quota) * width
        floor = ops.max(ops.concat([floor, least], 1), 1) if top_k else least
    return ops.concat([floor, quota], 1)


def _nucleus(
    ops: Backend, scores: Tensor, ranked: Tensor, temperature: Tensor, top_p: float
) -> tuple[Tensor, Tensor]:
    """Return the floor and the quota of the fewest tokens that have `top_p` of the probability.

    Only the `ranked` largest scores count, and any that tie with the last of them.
    """
    count, top = ranked.shape[1], ranked[:, :1]
    weights = ops.exp((ranked - top) / temperature)
    mass = ops.cumsum(weights)
    total = mass[:, -1:]
    if count < scores.shape[1]:
        wide = ops.widen(scores)
        admitted = ops.sum(ops.cast(wide >= ops.cast(ranked[:, -1:], wide), wide), 1)
        total = total + (ops.cast(admitted, total) - count) * weights[:, -1:]
    needed = total * top_p
    too_few = ops.sum(ops.cast(mass < needed, mass), 1)
    last = too_few - ops.cast(too_few >= count, too_few)
    floor = _at(ops, ranked, last)
    above = ops.max(mass * ops.cast(ranked > floor, mass), 1)
    return floor, (needed - above) / _at(ops, weights, last)


def _edited(ops: Backend, logits: Tensor, cells: Tensor, edits: Tensor) -> Tensor:
    """Return a copy of `logits` in fp32, with the edits that `Penalizer.edits` describes."""
    rows, width = logits.shape
    wide = ops.widen(logits).reshape([-1])
    spare = ops.zeros([cells.shape[0]], wide)  # for the edits that are only padding
    flat = ops.concat([wide, spare], 0).reshape([-1, 1])
    values = ops.take_rows(flat, cells) + edits[:, :1]
    is_negative = ops.cast(values < 0, values)
    factors = is_negative * edits[:, 1:2] + (1 - is_negative) * edits[:, 2:]
    flat = ops.put_rows(flat, cells, values * factors)
    return ops.rows(flat, 0, rows * width).reshape([rows, width])


def _at(ops: Backend, x: Tensor, columns: Tensor) -> Tensor:
    """Return one value of each row of `x`. Both `columns` and the result are [rows, 1]."""
    starts = ops.arange(x.shape[0], columns) * x.shape[1]
    return ops.take_rows(x.reshape([-1, 1]), starts + ops.cast(columns, starts).reshape([-1]))
