"""Keeping ranks in agreement when a user calls a model. Training and generation skip this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.group import Solo
from polyshard.core.nn.module import check_first_call, walk
from polyshard.core.parallel.agreement import check_divided, check_same, sample
from polyshard.core.pipeline.stage import Stage

_SAME_CALL = "ranks that differ only in tp, cp or pp make the same call, so choose data by dp.rank"


@dataclass
class RankChecks:
    """A comparison between ranks: of inputs at every call, and of weights at a mode's first call.

    A mode is whether the model is training, whether autograd records, and whether there is a loss.
    """

    checked_modes: list[tuple[bool, ...]] = field(default_factory=list)
    initial_samples: dict[str, list[float]] = field(default_factory=dict)  # by "tp" or "ep"

    def record_initial_shards(self, model: Stage) -> None:
        """Sample the freshly loaded shards, so that a later broadcast over them can be detected."""
        self.initial_samples = {axis: sample(model.ops, x) for axis, x in _shards(model).items()}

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
        has_loss = given.get("labels") is not None or bool(given.get("next_token_loss"))
        if mesh.size > mesh.batch_group.size:
            # Without a loss, a replica may be called on its own.
            replicas = mesh.batch_group if has_loss else Solo(ops, [mesh.rank])
            replicas.together(lambda: check_same([mesh.tp, mesh.cp, mesh.pp], given, _SAME_CALL))
        mode = model.training, ops.is_recording(), has_loss
        if mode not in self.checked_modes:
            callers = mesh.world if has_loss else mesh.pp
            callers.together(lambda: self._align_weights(model, has_loss))
            self.checked_modes.append(mode)

    def _align_weights(self, model: Stage, has_loss: bool) -> None:
        """Broadcast the user's added parameters, and then check the model's own weights.

        Replicas must have the same weights. The shards of tp and ep must not have been overwritten
        with one rank's, as they are by a wrapper such as DDP.
        """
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
        first = {p.name: p.tensor for p in declared[:1] if not p.sharding.stack}
        mesh.tp.together(lambda: check_same([replicas], first, "load one model on every rank"))
        for axis, shard in _shards(model).items():
            group, other = (mesh.tp, mesh.ep) if axis == "tp" else (mesh.ep, mesh.tp)
            other.together(partial(check_divided, group, shard, self.initial_samples.get(axis, [])))


def _shards(model: Stage) -> dict[str, Tensor]:
    """Return this rank's part of one matrix that tp divides, and of one that ep does."""
    found: dict[str, Tensor] = {}
    for p in model.declared():
        if p.tensor.ndim == 2 and model.mesh.tp.size > 1 and not p.sharding.is_copied:
            found.setdefault("tp", p.tensor)
        if p.sharding.stack and model.mesh.ep.size > 1:
            found.setdefault("ep", p.tensor)
    return found
