"""Building this rank's share of the model that a spec describes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from polyshard.core.errors import InputError
from polyshard.core.parallel.agreement import check_same
from polyshard.core.parallel.mesh import Mesh, check_mesh
from polyshard.core.parallel.sharding import Split
from polyshard.core.pipeline.placement import Frozen, Placement
from polyshard.models.encoder_decoder.model import EncoderDecoder
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec
from polyshard.models.interface.model import Model
from polyshard.models.interface.single_stack import SingleStack
from polyshard.models.spec import Spec
from polyshard.models.traits import traits_of


def build(
    spec: Spec,
    mesh: Mesh,
    seed: int = 0,
    *,
    layers: Sequence[int] | None = None,
    half: str | None = None,
) -> Model:
    """Return a new model in training mode, whose weights depend on `spec` and `seed` alone.

    `layers` lists how many layers each pipeline stage takes; by default cost decides. `half` keeps
    only the "encoder" or the "decoder" of a model that has both.
    """
    model = build_empty(spec, mesh, seed, layers=layers, half=half)
    given = {"seed": seed, "layers": layers and [*map(int, layers)], "half": half}
    check_same([mesh.world], given | spec.model_dump(), "give build the same on every rank")
    for parameter in model.weights():
        parameter.initialise(seed)
    model.checks.record_initial_shards(model)
    return model


def build_empty(
    spec: Spec,
    mesh: Mesh,
    seed: int = 0,
    *,
    layers: Sequence[int] | None = None,
    half: str | None = None,
    chunks: int = 1,
    frozen: Frozen | None = None,
) -> Model:
    """Return a model whose parameters are allocated, and not yet filled."""
    if not isinstance(spec, Spec):
        raise InputError(f"a model is built from a spec, such as LlamaSpec(), not from {spec!r}")
    if half is None:
        blocks = spec.blocks()
    elif isinstance(spec, EncoderDecoderSpec):
        blocks = spec.half_blocks(half)
    else:
        raise InputError(f"half is {half!r}, and {spec.model_type} has no halves; leave it out")
    check_mesh(mesh, "build")
    if mesh.cp.size > 1 or mesh.layout.sequence:
        traits = traits_of(spec)
        traits.check_layout(mesh.layout)
        mesh = replace(mesh, tokenless=traits.tokenless)
    experts = [block.experts for block in blocks if block.experts]
    if experts:  # checked here, so that a stage without experts refuses too
        Split.even(min(experts), mesh.ep.size, "experts", "ep")
    kind = EncoderDecoder if isinstance(spec, EncoderDecoderSpec) else SingleStack
    return kind(mesh, spec, Placement(blocks, mesh.pp.size, layers, chunks, frozen), seed)
