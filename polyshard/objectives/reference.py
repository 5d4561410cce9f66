"""DPO's reference: the log-probabilities of each pair's answers under the starting model.

No second model is held. A new adapter leaves its base as it was, so the model is then simply run
with the adapter off. Otherwise the figures are computed before the first step, and kept.
"""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.nn.lm_head import LMHead
from polyshard.core.parallel.sharding import part_of
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.data.samples import Samples
from polyshard.lora.adapter import adapter_of, is_base_the_start
from polyshard.objectives.pairs import log_probabilities, pairs_in
from polyshard.objectives.preparation import Beginning, Preparation, Runner

FILE = "reference.npy"  # in a checkpoint
REFERENCE = "reference"  # the name of the figures among a sample's `document_extras`
_RECORD = np.dtype([("key", "<u8"), ("answers", "<f8", 2)])


def with_reference(pair: Sample, answers: Array) -> Sample:
    return replace(pair, document_extras={**pair.document_extras, REFERENCE: answers})


class Reference(Preparation):
    """The preparation that gives each pair its answers' log-probabilities at the start."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.mesh = runner.model.mesh
        # Whether each step computes its own figures, with the adapter off.
        self.is_live = is_base_the_start(adapter_of(runner.model), is_adapter_new=True)
        self.known: dict[int, Array] = {}  # by a hash of the pair's tokens

    def begin(self, beginning: Beginning) -> None:
        if beginning.stored is None:
            self.is_live &= beginning.is_adapter_new
        else:
            self.is_live = FILE not in beginning.stored
            if not self.is_live:
                records = np.load(beginning.stored[FILE])
                self.known = dict(zip(records["key"].tolist(), records["answers"], strict=True))
        if self.is_live:
            return
        missing = [self._missing(pairs) for pairs in beginning.upcoming]
        if any(missing) or beginning.is_start_in_doubt:
            beginning.load_starting_model()
        for pairs in filter(None, missing):
            self.known |= self._compute(
                pairs, partial(beginning.on_progress, "DPO's reference: pair")
            )

    def before_step(self, local: LocalBatch, number: int) -> LocalBatch:
        if self.is_live:
            found = self._measure(local, as_base_model=True)
        else:
            found = [self.known[_key(pair)] for pair in local.samples]
        if not found:  # on a stage before the last, which has no use for them
            return local
        pairs = zip(local.samples, found, strict=True)
        return replace(local, samples=[with_reference(*pair) for pair in pairs])

    def files(self) -> dict[str, bytes]:
        if self.is_live:
            return {}
        content = io.BytesIO()
        np.save(content, np.array(list(self.known.items()), _RECORD))
        return {FILE: content.getvalue()}

    def agrees_with_model(self, samples: Sequence[Sample], tolerance: float) -> bool:
        fresh = self._compute(samples, lambda done, total: None)
        both = fresh.keys() & self.known.keys()
        return all(np.allclose(fresh[key], self.known[key], tolerance, tolerance) for key in both)

    def _missing(self, pairs: Sequence[Sample]) -> Samples:
        """Return the pairs whose figures are not known. Each rank looks at some of them."""
        world, places = self.mesh.world, list(range(len(pairs)))
        if places and self.known:
            mine = part_of(len(pairs), world.size, world.rank)
            found = world.exchange([i for i in mine if _key(pairs[i]) not in self.known])
            places = [i for each in found for i in each]
        return _selected(pairs, places)

    def _compute(
        self, pairs: Sequence[Sample], on_progress: Callable[[int, int], None]
    ) -> dict[int, Array]:
        """Return the figures of `pairs` under the model as it is now, on every rank."""
        mine: list[tuple[int, list[float]]] = []
        for start in range(0, len(pairs), self.runner.stride):
            stop = min(start + self.runner.stride, len(pairs))
            local = self.runner.read(_selected(pairs, range(start, stop)))
            found = self._measure(local, as_base_model=False)
            if found and self.mesh.tp.rank == 0:
                mine += [(_key(p), x.tolist()) for p, x in zip(local.samples, found, strict=True)]
            on_progress(stop, len(pairs))
        return {key: np.array(x) for each in self.mesh.world.exchange(mine) for key, x in each}

    def _measure(self, local: LocalBatch, *, as_base_model: bool) -> list[Array]:
        """Return the figures of this replica's pairs on the last stage, and none on the others."""
        ops, recorder = self.mesh.backend, _Recorder()
        step = Step(objective=recorder, dropout="off", as_base_model=as_base_model)
        self.runner.forward(local, step)
        return list(ops.numpy(ops.concat(recorder.found, 0))) if recorder.found else []


@dataclass
class _Recorder:
    """A loss of zero that keeps the answers' log-probabilities."""

    reports: ClassVar[tuple[str, ...]] = ()
    found: list[Tensor] = field(default_factory=list)

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
        # Even a batch of fillers takes part in the collectives.
        sums = log_probabilities(head, head.token_losses(hidden, batch), batch)
        if pairs_in(batch):
            self.found.append(sums)
        return head.ops.widen(head.ops.zeros([], hidden))


def _selected(pairs: Sequence[Sample], places: Sequence[int]) -> Samples:
    return Samples(len(places), lambda chosen: [pairs[places[i]] for i in chosen.tolist()])


def _key(pair: Sample) -> int:
    """Return the hash by which a checkpoint's file knows a pair."""
    arrays: list[Any] = [pair.input_ids, pair.position_ids, pair.targets]
    if pair.source:
        arrays.append(pair.source.input_ids)
    content = np.concatenate([[len(pair.input_ids)], *arrays]).astype("<i8").tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
