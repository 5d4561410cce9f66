"""What a model allows, found by running it on tensors without values.

Context parallelism, sequence parallelism and a decoding cache are right only if tokens meet nowhere
but in attention. No author has to declare that: each is used where this probe has shown it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyshard.core.backend import Array, Shape, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.errors import InputError
from polyshard.core.experts.layer import Experts
from polyshard.core.experts.router import Router
from polyshard.core.nn.attention import DotProductAttention
from polyshard.core.nn.document_heads import Pooling
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear
from polyshard.core.nn.lm_head import LMHead
from polyshard.core.nn.module import walk
from polyshard.core.nn.rope import RotaryEmbedding
from polyshard.core.parallel.layout import Layout
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Placement, Written
from polyshard.core.pipeline.stage import Stage
from polyshard.core.shapes.probe import Mixing, ProbeBackend, Watch
from polyshard.models.spec import Spec

_PRIMES = 263, 269, 271, 277, 281, 283, 293  # numbers of tokens
_TRUSTED = DotProductAttention, Experts, Pooling, RotaryEmbedding, Router
# Whether each layer's output is inside a tensor-parallel region.
_REGIONS: dict[Any, bool] = {
    ColumnParallelLinear: True,
    Router: True,
    RowParallelLinear: False,
    Experts: False,
}


@dataclass(frozen=True)
class Traits:
    """The facts about a model that its spec does not state. A reason is a clause, or None."""

    outputs: int  # in each row of the head's output
    per_document: bool = False  # whether that has a row for each document, and not for each token
    has_lm_head: bool = True
    sees_ahead: bool = False  # whether some of its attention is not causal
    shifts_labels: bool = True  # whether a token predicts the next token's label
    against_cp: str | None = None
    against_sequence: str | None = None
    against_cache: str | None = None
    tokenless: frozenset[Shape] = frozenset()  # of the tensors without tokens that `enter` is given

    def check_layout(self, layout: Layout) -> None:
        """Refuse a layout that divides the tokens where the model needs them together."""
        if layout.cp > 1 and self.against_cp:
            instead = "" if self.against_sequence else ", and use tp with sequence parallelism"
            raise InputError(
                f"cp is {layout.cp}, and context parallelism cannot serve this model, since "
                f"{self.against_cp}; leave cp out{instead}"
            )
        if layout.sequence and layout.tp > 1 and self.against_sequence:
            raise InputError(
                f"sequence parallelism cannot serve this model, since {self.against_sequence}; "
                "set sequence to false"
            )

    def check_predicts_next(self, what: str) -> None:
        """Refuse `what`, unless each token's output is a distribution over the next token."""
        if self.sees_ahead:
            reason = "its attention is not causal, so each token sees those after it"
        elif not (self.has_lm_head and self.shifts_labels):
            reason = "its head does not predict the next token"
        else:
            return
        raise InputError(f"this model cannot {what}, since {reason}; call it for its logits")


_known: dict[tuple[type[Spec], str], Traits] = {}


def traits_of(spec: Spec) -> Traits:
    """Return a model's traits. Each spec is probed once."""
    key = type(spec), spec.model_dump_json()  # a spec with a list among its fields has no hash
    if key not in _known:
        _known[key] = _find_traits(spec)
    return _known[key]


def _find_traits(spec: Spec) -> Traits:
    if spec.has_encoder:  # all of whose layers are our own
        return Traits(
            spec.vocab_size,
            sees_ahead=getattr(spec, "decoder_mask_type", "causal") != "causal",
            against_cp=f"a {spec.model_type} is an encoder-decoder",
        )
    traits = _Probe(spec).traits()
    if not spec.takes_cp and not traits.against_cp:
        return replace(traits, against_cp="its spec sets takes_cp to False")
    return traits


class _Probe:
    """A model on the probing backend, and two passes of one document through it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.watch = Watch(
            trusted=[layer.forward for layer in _TRUSTED],
            regions={layer.forward: is_inside for layer, is_inside in _REGIONS.items()},
        )
        self.entered: list[Shape] = []
        mesh = replace(Mesh.of(ProbeBackend(self.watch), Layout()), on_enter=self._note_entry)
        self.stage = Stage(mesh, Placement(spec.blocks(), 1))
        sizes = {size for p in self.stage.declared() for size in p.shape}
        self.watch.tokens = next(n for n in _PRIMES if all(size % n for size in sizes))

    def traits(self) -> Traits:
        stage, watch = self.stage, self.watch
        last = stage.placement.blocks[-1]
        head = stage.module_of(last)
        layers = [layer for _, layer in walk(stage.ops, stage, "")]
        sees_ahead = any(isinstance(x, DotProductAttention) and not x.causal for x in layers)

        try:
            shape = self._passes()
        except Exception as error:  # whatever a layer that goes beyond the contract raises
            failure = f"more than the backend's operations ({type(error).__name__}: {error})"
            watch.mixings.append(Mixing(tuple(watch.running), failure, is_inside=False))
            shape = Written(last, "output").shape(self._batch(np.arange(watch.tokens)))

        # The last block has all tokens under sequence parallelism, and a layer that keeps a state
        # while decoding sees to the cache itself.
        outside = [m for m in watch.mixings if not (m.is_inside or head in m.layers)]
        stateless = [m for m in watch.mixings if not any(hasattr(x, "new_state") for x in m.layers)]
        bias = "its attention has a bias" if watch.has_bias else None
        tie = None
        if last.stored_as and not isinstance(head, LMHead):  # only part of it would need summing
            tie = f"{last.path}, which has all tokens, shares a weight with a block that has some"
        tokenless = frozenset(shape for shape in self.entered if not watch.token_dims(shape))
        return Traits(
            outputs=shape[-1] if len(shape) > 1 else 1,
            per_document=bool(shape) and shape[0] != watch.tokens,
            has_lm_head=isinstance(head, LMHead),
            sees_ahead=sees_ahead,
            shifts_labels=getattr(head, "shifts_labels", False) and not sees_ahead,
            against_cp=_reason(watch.mixings) or bias,
            against_sequence=_reason(outside) or tie or self._ambiguous_entry(tokenless),
            against_cache=_reason(stateless) or bias,
            tokenless=tokenless,
        )

    def _passes(self) -> Shape:
        """Run the tokens in order and then shuffled, and return the shape of the output.

        An array that a layer makes on the host must be shuffled alike, or else a token's value in
        it depends on other tokens or on the token's place in the batch.
        """
        watch = self.watch
        order = np.random.default_rng(0).permutation(watch.tokens)
        shape = self._run(np.arange(watch.tokens))
        first, watch.arrays = watch.arrays, []
        self._run(order)
        for (layers, before), (_, after) in zip(first, watch.arrays, strict=True):
            (dim,) = watch.token_dims(before.shape)
            by_token = [np.moveaxis(x, dim, 0).reshape(watch.tokens, -1) for x in (before, after)]
            if not np.array_equal(by_token[0][order], by_token[1], equal_nan=True):
                what = "an array that depends on the order of the tokens"
                watch.mixings.append(Mixing(layers, what, is_inside=False))
        return shape

    def _run(self, positions: Array) -> Shape:
        with self.stage.ops.no_grad():
            batch = self._batch(positions)
            tensors: dict[str, Any] = {"batch": batch}
            for block in self.stage.routes(batch)[0].blocks:
                tensors |= self.stage.run_block(block, batch, tensors)
        self.watch.reach_tokens(tensors["output"])
        return tuple(tensors["output"].shape)

    def _batch(self, positions: Array) -> Batch:
        ids = positions % self.spec.vocab_size
        sample = Sample(0, ids, positions % self.spec.longest, (len(ids),))
        return Batch.of([sample], Step(dropout="off"))

    def _note_entry(self, x: Tensor) -> Tensor:
        self.entered.append(x.shape)
        inside = x.view(x.shape)
        inside.is_inside = bool(self.watch.token_dims(x.shape))
        return inside

    def _ambiguous_entry(self, tokenless: frozenset[Shape]) -> str | None:
        """Return a reason if `enter` could not tell a parameter from some number of tokens."""
        rows = {shape[1:] for shape in self.entered if shape not in tokenless}
        for shape in sorted(tokenless):
            if shape[1:] in rows:
                return (
                    f"`enter` is given both tokens and a tensor of shape {shape} that looks like "
                    "them, which should be reshaped only after `enter`"
                )
        return None


def _reason(mixings: Sequence[Mixing]) -> str | None:
    if not mixings:
        return None
    layers, what, _ = mixings[0]
    paths = [layer.bound_path for layer in layers]
    return f"{paths[-1] if paths else 'a block'} uses {what}"
