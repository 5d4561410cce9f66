"""Giving an adapter to a model that has already been built and filled."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.errors import InputError
from polyshard.core.nn.module import walk
from polyshard.core.parallel import gathering
from polyshard.core.parallel.agreement import check_same
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.pipeline.placement import Block, Placement
from polyshard.lora.adapter import Adapter, adapter_of
from polyshard.lora.config import LoraConfig
from polyshard.lora.targets import Modules
from polyshard.models.freezing import find_frozen
from polyshard.models.interface.model import Model


def add_lora(model: Model, **keys: Any) -> Model:
    """Freeze `model` and give it an adapter, in place. It takes the keys of [lora].

    Every rank calls it, before it makes an optimizer or wraps any layer.
    """
    if not isinstance(model, Model):
        raise InputError(
            f"add_lora takes a model from polyshard.load or polyshard.build, not a "
            f"{type(model).__name__}; PEFT adapts other models"
        )
    if adapter_of(model):
        raise InputError(
            "this model has an adapter already; train that on, or merge it with `polyshard export`"
        )
    config, world = LoraConfig.parse(keys, "lora"), model.mesh.world
    check_same([world], config.model_dump(), "give add_lora the same on every rank")
    adapter = config.resolve(model.spec, model.stored_in_four_bits)
    world.together(lambda: _check_unwrapped(model))
    before = {p.name: p for p in model.weights()}
    adapt(model, adapter)
    model.frozen_by_trainer -= model.placement.frozen.parameters  # or the next would thaw the base
    for parameter in model.weights():
        if adapter.adds(parameter.name):
            parameter.initialise(model.seed)
        elif parameter.sharding.in_nf4:
            model.masters.pop(parameter.name, None)
            _quantise(parameter, before.pop(parameter.name), model.some_weight())
    model.checks.record_initial_shards(model)
    return model


def _quantise(packed: Parameter, wide: Parameter, like: Tensor) -> None:
    """Fill `packed` from the whole of `wide`, since blocks may go on in other ranks' shards.

    The values are first rounded to the type of `like`, as ZeRO-3's fp32 slices are for each pass.
    """
    ops = packed.mesh.backend
    rounded = replace(wide, tensor=ops.cast(ops.detach(wide.tensor), like))
    packed.fill(gathering.reader_of(packed, ops.numpy(gathering.gather(rounded))))


def adapt(model: Model, adapter: Adapter) -> None:
    """Give `model` the adapter's factors, unfilled, and in fp32 whatever the base is in."""
    spec, before = Modules(model.spec).spec_with(adapter), model.placement
    paths = {block.path for block in before.blocks}  # it may be one half of an encoder-decoder
    blocks = {block.path: block for block in spec.blocks() if block.path in paths}
    for block in model.blocks:
        if blocks[block.path].name != block.name:
            _untie(model, block)
    layers = [sum(block.is_layer for block in stage) for stage in before.stages]
    # A user's loop may unfreeze anything later, so gradients still pass through every block.
    frozen = find_frozen(spec, (), adapter)._replace(blocks=frozenset())
    model.spec = spec
    model.place(Placement(list(blocks.values()), before.ranks, layers, before.chunks, frozen))
    model.convert(adapter, precision="fp32")


def _untie(model: Model, block: Block) -> None:
    """Give a block that shares its weight a copy of its own."""
    layer, ops = model.module_of(block), model.ops
    tied = layer.weight
    layer.weight = ops.parameter(tuple(tied.shape), model.mesh.precision)
    with ops.no_grad():
        ops.overwrite(layer.weight, tied)


def _check_unwrapped(model: Model) -> None:
    for block in model.blocks:
        for path, layer in walk(model.ops, model.module_of(block), block.path):
            if layer.bound_path != path:
                raise InputError(f"{path} has been wrapped or replaced; call add_lora first")
