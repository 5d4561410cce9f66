"""The gradients that the backward passes of a user's own calls leave in a model."""

from __future__ import annotations

from polyshard.core.errors import InputError
from polyshard.core.parallel import buckets
from polyshard.core.parallel.parameter import Parameter
from polyshard.models.interface.model import Model


def check_source(model: Model, has_inputs: bool) -> None:
    """Refuse a step unless either inputs or earlier backward passes give it its gradients."""
    grads = (model.ops.grad(p.tensor) for p in model.declared())
    holds = bool(model.sliced_gradients) or any(grad is not None for grad in grads)
    told = model.mesh.world.exchange([has_inputs, holds])
    if any(theirs != has_inputs for theirs, _ in told):
        raise InputError("only some ranks have given this step inputs; give every rank some")
    are_held = any(theirs for _, theirs in told)
    if has_inputs and are_held:
        raise InputError(
            "the model holds gradients from a backward pass; apply them with trainer.step() and no "
            "inputs, or discard them with trainer.zero_grad()"
        )
    if has_inputs and not model.ops.is_recording():
        raise InputError("a step needs autograd, which is off; call it outside no_grad")
    if not (has_inputs or are_held):
        raise InputError(
            "this step has neither inputs nor gradients; give it a call's keywords, or call "
            "backward on a loss first"
        )


def take(model: Model) -> list[Parameter]:
    """Remove the gradients from the model, and return them as the reducer would: fp32, and sliced.

    The backward passes have already reduced them.
    """
    ops, grads = model.ops, []
    sliced, model.sliced_gradients = model.sliced_gradients or {}, {}
    for p in model.declared():
        grad = ops.take_grad(p.tensor)
        if model.mesh.layout.zero == 3:
            grad = sliced[p.name].tensor if p.name in sliced else None
        elif grad is not None and model.mesh.layout.zero:
            grad = buckets.share_of(p.replicas, grad)
        if grad is not None and p.trainable:
            grads.append(p.as_state(ops.widen(grad)))
    return grads
