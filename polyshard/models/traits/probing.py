"""Running a spec on the probing backend, and reading its traits from what that notices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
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
from polyshard.core.nn.document_heads import DocumentHead, Pooling
from polyshard.core.nn.heads import Head
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear
from polyshard.core.nn.lm_head import LMHead
from polyshard.core.nn.module import Module, walk
from polyshard.core.nn.recurrent import Recurrence
from polyshard.core.nn.rope import RotaryEmbedding
from polyshard.core.parallel.layout import Layout
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Block, Placement, TokenInput, Written
from polyshard.core.pipeline.stage import Stage
from polyshard.core.shapes.probe import Mixing, ProbeBackend, Watch, watched
from polyshard.models.spec import Spec
from polyshard.models.traits.record import Traits

_PRIMES = 263, 269, 271, 277, 281, 283, 293  # numbers of tokens
_TRUSTED = DotProductAttention, Experts, Pooling, Recurrence, RotaryEmbedding, Router
# Whether each layer's output is inside a tensor-parallel region.
_REGIONS: dict[Any, bool] = {
    ColumnParallelLinear: True,
    Router: True,
    RowParallelLinear: False,
    Experts: False,
}


def sees_ahead(stage: Stage) -> bool:
    """Return whether any of a stage's attention is not causal."""
    layers = (layer for _, layer in walk(stage.ops, stage, ""))
    return any(isinstance(layer, DotProductAttention) and not layer.causal for layer in layers)


class _Unbuilt(Module):
    """The stand-in for a block that only a real framework can build."""

    def __init__(self, mesh: Mesh, error: Exception) -> None:
        super().__init__(mesh)
        self.error = error

    def forward(self, *inputs: Any) -> Tensor:
        raise self.error


def _built_if_possible(block: Block, mesh: Mesh) -> Module:
    try:
        return block.build(mesh)
    except InputError:
        raise
    except Exception as error:
        return _Unbuilt(mesh, error)


class Probe:
    """A model on the probing backend, and two passes of one document through it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.watch = Watch(
            trusted=[layer.forward for layer in _TRUSTED],
            regions={layer.forward: is_inside for layer, is_inside in _REGIONS.items()},
            gathering=lambda layer: getattr(layer, "gather_output", False),
        )
        self.entered: list[Shape] = []
        self.failures: list[str] = []  # the path of each layer that has raised an error
        mesh = replace(Mesh.of(ProbeBackend(self.watch), Layout()), on_enter=self._note_entry)
        blocks = [replace(b, build=partial(_built_if_possible, b)) for b in spec.blocks()]
        self.stage = Stage(mesh, Placement(blocks, 1))
        sizes = {size for p in self.stage.declared() for size in p.shape}
        self.watch.tokens = next(n for n in _PRIMES if all(size % n for size in sizes))

    def traits(self) -> Traits:
        stage, watch = self.stage, self.watch
        last = stage.placement.blocks[-1]
        head = stage.module_of(last)
        shape = self._passes()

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
            per_document=isinstance(head, DocumentHead) or shape[:1] not in ((), (watch.tokens,)),
            has_lm_head=isinstance(head, LMHead),
            sees_ahead=sees_ahead(stage),
            recurs=any(isinstance(x, Recurrence) for _, x in walk(stage.ops, stage, "")),
            shifts_labels=getattr(head, "shifts_labels", False) and not sees_ahead(stage),
            against_cp=_reason(watch.mixings) or bias or _own_loss(head),
            against_sequence=_reason(outside)
            or tie
            or self._gathered(head)
            or self._ambiguous_entry(tokenless),
            against_cache=_reason(stateless) or bias,
            mixes_by_position=self._mixes_by_position(),
            tokenless=tokenless,
        )

    def failing_layers(self) -> list[str]:
        """Run a pass, and return the paths of the layers that cannot run on this backend."""
        self.failures = []
        self._run(np.arange(self.watch.tokens))
        return self.failures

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
        for (layers, before), (_, after) in zip(first, watch.arrays, strict=False):
            (dim,) = watch.token_dims(before.shape)
            by_token = [np.moveaxis(x, dim, 0).reshape(watch.tokens, -1) for x in (before, after)]
            if not np.array_equal(by_token[0][order], by_token[1], equal_nan=True):
                what = "an array that depends on the order of the tokens"
                watch.mixings.append(Mixing(layers, what, is_inside=False))
        return shape

    def _mixes_by_position(self) -> bool:
        """Return whether a block that mixes tokens makes an array that their positions change."""
        watch, found = self.watch, []
        mixers = [mixing.layers[0] for mixing in watch.mixings if mixing.layers]
        for first_position in (0, 1) if mixers else ():
            watch.arrays = []
            self._run(np.arange(watch.tokens), first_position)
            found.append([x.tobytes() for by, x in watch.arrays if by and by[0] in mixers])
        return bool(found) and found[0] != found[1]

    def _run(self, order: Array, first_position: int = 0) -> Shape:
        with self.stage.ops.no_grad():
            batch = self._batch(order, first_position)
            tensors: dict[str, Any] = {"batch": batch}
            for block in self.stage.routes(batch)[0].blocks:
                tensors |= self._run_block(block, batch, tensors)
        self.watch.reach_tokens(tensors["output"])
        return tuple(tensors["output"].shape)

    def _run_block(self, block: Block, batch: Batch, tensors: dict[str, Any]) -> dict[str, Any]:
        """Run a block, or if it goes beyond the contract, go on with the shapes it declares."""
        watch, ops = self.watch, self.stage.ops
        try:
            return self.stage.run_block(block, batch, tensors)
        except Exception as error:
            failure = f"more than the backend's operations ({type(error).__name__}: {error})"
            watch.mixings.append(Mixing(tuple(watch.running), failure, is_inside=False))
            self.failures.append(watch.running[-1].bound_path if watch.running else block.path)
            watch.running.clear()
        return {
            name: block.shape
            and ops.tensor(np.zeros(Written(block, name).shape(batch), np.float32))
            for name in block.outputs
        }

    def _batch(self, order: Array, first_position: int) -> Batch:
        """Return one document of varied tokens, whose rows are in that order."""
        spec, watch, rng = self.spec, self.watch, np.random.default_rng(1)
        ids = rng.integers(0, spec.vocab_size, watch.tokens)
        special = [spec.bos_token_id, spec.pad_token_id, *spec.end_tokens]
        for i, token in enumerate(x for x in special if x in range(spec.vocab_size)):
            ids[i % watch.tokens] = token
        extras = {}
        for read in (read for block in self.stage.blocks for read in block.reads):
            if isinstance(read, TokenInput):
                values = rng.integers(0, read.choices or 2, watch.tokens)
                extras[read.name] = values.astype(type(read.default))[order]
        positions = (order + first_position) % spec.longest
        sample = Sample(0, ids[order], positions, (watch.tokens,), extras=extras)
        batch = Batch.of([sample], Step(dropout="off"))
        packed = batch.packed
        packed = replace(
            packed,
            indices={name: watched(x, watch) for name, x in packed.indices.items()},
            extras={name: watched(x, watch) for name, x in packed.extras.items()},
        )
        batch = replace(batch, packed=packed)
        vars(batch)["tokens_before"] = watched(order, watch)
        return batch

    def _gathered(self, head: Module) -> str | None:
        """Return a reason if a replicated weight meets all tokens outside a region."""
        for layers in self.watch.gathered_users:
            if head not in layers and not isinstance(layers[-1], RowParallelLinear):
                return (
                    f"{layers[-1].bound_path} applies a weight after a column-parallel layer with "
                    "gather_output, which has all tokens"
                )
        return None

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


def _own_loss(head: Module) -> str | None:
    """Return a reason against cp if a head's loss may be more than a sum over its targets."""
    is_of_tokens = isinstance(head, Head) and not isinstance(head, DocumentHead)
    if is_of_tokens and type(head).own_loss is not Head.own_loss:  # type: ignore[attr-defined]
        return f"{head.bound_path} has a loss of its own, which may need whole documents"
    return None


def _reason(mixings: Sequence[Mixing]) -> str | None:
    if not mixings:
        return None
    layers, what, _ = mixings[0]
    paths = [layer.bound_path for layer in layers]
    return f"{paths[-1] if paths else 'a block'} uses {what}"
