"""Keeping ranks in agreement when a user calls a model. The command skips this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from polyshard.core.group import Solo
from polyshard.core.nn.module import check_first_call, walk
from polyshard.core.parallel.agreement import check_divided, check_same, check_unwrapped, sample
from polyshard.core.parallel.drift import Drift
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.pipeline.stage import Stage

_SAME_CALL = "ranks that differ only in tp, cp or pp make the same call, so choose data by dp.rank"


@dataclass
class RankChecks:
    """A comparison between ranks: of inputs and a few weights, and of more at a mode's first call.

    A mode is whether the model is training, whether autograd records, and whether there is a loss.
    """

    checked_modes: list[tuple[bool, ...]] = field(default_factory=list)
    shard_samples: dict[str, list[float]] = field(default_factory=dict)  # by "tp" or "ep"
    drift: Drift = field(default_factory=Drift)

    def record_initial_shards(self, model: Stage) -> None:
        """Sample the freshly loaded shards, so that a later broadcast over them can be detected."""
        self.shard_samples = _samples(_shards(model.weights()))
        self.drift = Drift()

    def after_backward(self, model: Stage) -> None:
        """Note some of the gradients that a backward pass has left, to see what is done to them."""
        if model.mesh.pp.size > 1:
            self.drift.note_gradients([model.declared([block]) for block in model.blocks])

    def before_call(self, model: Stage, arguments: Mapping[str, Any]) -> None:
        """Refuse a call whose arguments, or whose model's weights, differ where they must not.

        At a mode's first call, parameters that the user has added to the model are also overwritten
        with the first replica's values, as DDP would do.
        """
        mesh = model.mesh
        ops = model.ops
        given = {k: getattr(x, "encoder_last_hidden_state", x) for k, x in arguments.items()}
        given |= {k: ops.host(x) for k, x in given.items() if isinstance(x, list)}
        given["model.training"] = model.training
        given |= {f"model.{name}": getattr(model, name) for name in ("seed", "calls")}
        has_loss = given.get("labels") is not None or bool(given.get("next_token_loss"))
        if mesh.size > mesh.batch_group.size:
            # Without a loss, a replica may be called on its own.
            replicas = mesh.batch_group if has_loss else Solo(ops, [mesh.rank])
            replicas.together(lambda: check_same([mesh.tp, mesh.cp, mesh.pp], given, _SAME_CALL))
        mode = model.training, ops.is_recording(), has_loss
        callers = mesh.world if has_loss else mesh.pp
        declared = model.declared()
        _check_unwrapped(declared)
        if mesh.tp.size * mesh.pp.size * mesh.ep.size > 1:
            callers.together(lambda: self._check_shares(model, declared))
        if mode not in self.checked_modes:
            callers.together(lambda: self._align_weights(model, has_loss))
            self.checked_modes.append(mode)

    def before_generation(self, model: Stage) -> None:
        """Refuse to generate from shares that no longer make up one model."""
        mesh = model.mesh
        if mesh.tp.size * mesh.pp.size * mesh.ep.size > 1:
            mesh.world.together(lambda: self._check_shares(model, model.declared()))

    def _check_shares(self, model: Stage, declared: Sequence[Parameter]) -> None:
        """Check that the ranks' shares still make up one model, whatever the user has done since.

        A wrapper such as DDP overwrites the shards of tp and ep with one rank's, and a framework's
        own clipping makes the ranks take unequal steps.
        """
        mesh = model.mesh
        held = model.weights() if model.prefetcher else declared
        shards = _shards(held)
        mesh.pp.together(partial(self._check_divided, shards))
        self.drift.check([mesh.tp, mesh.ep, mesh.pp], held)
        self.shard_samples = _samples(shards)

    def _check_divided(self, shards: Mapping[str, Parameter]) -> None:
        for axis, p in shards.items():
            group, other = (p.mesh.tp, p.mesh.ep) if axis == "tp" else (p.mesh.ep, p.mesh.tp)
            other.together(
                partial(check_divided, group, p.tensor, self.shard_samples.get(axis, []))
            )

    def _align_weights(self, model: Stage, has_loss: bool) -> None:
        """Broadcast the user's added parameters, and check that replicas have the same weights."""
        mesh = model.mesh
        ops = model.ops
        declared = model.declared()
        added = model.all_parameters()[len(declared) :]
        shares_gradients = has_loss or (bool(added) and ops.is_recording())
        replicas = mesh.replica_group if shares_gradients else mesh.cp
        if replicas.size > 1:
            for p in added:
                with ops.no_grad():
                    values = replicas.broadcast(ops.detach(p.tensor).reshape([-1]) * 1, 0)
                    ops.overwrite(p.tensor, values.reshape(list(p.tensor.shape)))
        if added:
            # An added parameter may rightly differ between tensor-parallel ranks. So it is the
            # layers' inputs that those ranks compare, in the next forward pass.
            for _, layer in walk(ops, model, ""):
                check_first_call(layer)
        whole = (p for p in model.weights()[:1] if p.rows is None and not p.sharding.stack)
        first = {p.name: p.tensor for p in whole}
        mesh.tp.together(lambda: check_same([replicas], first, "load one model on every rank"))


def _check_unwrapped(declared: Sequence[Parameter]) -> None:
    """Refuse a running data-parallel wrapper over ranks that hold different shares of a model."""
    for axis, p in _shards(declared).items():
        check_unwrapped(p.mesh.group(axis), p.tensor)
    for p in declared[:1]:
        check_unwrapped(p.mesh.pp, p.tensor)
        if p.mesh.layout.zero == 3:
            check_unwrapped(p.mesh.replica_group, p.tensor)


def _shards(held: Sequence[Parameter]) -> dict[str, Parameter]:
    """Return this rank's part of one matrix that tp divides, and of one that ep does."""
    found: dict[str, Parameter] = {}
    for p in held:
        if p.tensor.ndim == 2 and p.mesh.tp.size > 1 and not p.sharding.is_copied:
            found.setdefault("tp", p)
        if p.sharding.stack and p.mesh.ep.size > 1:
            found.setdefault("ep", p)
    return found


def _samples(shards: Mapping[str, Parameter]) -> dict[str, list[float]]:
    return {axis: sample(p.mesh.backend, p.tensor) for axis, p in shards.items()}
