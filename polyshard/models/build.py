"""From a spec to this rank's share of its model."""

from __future__ import annotations

from collections.abc import Sequence

from polyshard.core.errors import InputError, suggest
from polyshard.core.parallel.mesh import Mesh, check_mesh
from polyshard.core.pipeline.placement import Placement
from polyshard.models.causal_lm import CausalLM
from polyshard.models.encoder_decoder.model import EncoderDecoder
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec
from polyshard.models.model import Model
from polyshard.models.spec import Spec

HALVES = ("encoder", "decoder")


def build(
    spec: Spec,
    mesh: Mesh,
    seed: int = 0,
    *,
    layers: Sequence[int] | None = None,
    half: str | None = None,
) -> Model:
    """A new model in training mode, whose weights depend on `spec` and `seed` alone.

    `layers` lists how many layers each pipeline stage takes; by default cost decides. `half` keeps
    only the "encoder" or the "decoder" of a model that has both.
    """
    model = unfilled(spec, mesh, seed, layers=layers, half=half)
    for parameter in model.declared():
        parameter.initialise(seed)
    return model


def unfilled(
    spec: Spec,
    mesh: Mesh,
    seed: int = 0,
    *,
    layers: Sequence[int] | None = None,
    half: str | None = None,
    chunks: int = 1,
) -> Model:
    if not isinstance(spec, Spec):
        raise InputError(f"a model is built from a spec, such as LlamaSpec(), not from {spec!r}")
    if half is None:
        blocks = spec.blocks()
    elif not isinstance(spec, EncoderDecoderSpec):
        raise InputError(f"half is {half!r}, and {spec.model_type} has no halves; leave it out")
    elif half not in HALVES:
        raise InputError(f"unknown half {half!r}; {suggest(str(half), HALVES)}")
    else:
        blocks = spec.half_blocks(half)
    check_mesh(mesh, "build")
    kind = EncoderDecoder if isinstance(spec, EncoderDecoderSpec) else CausalLM
    return kind(mesh, spec, Placement(blocks, mesh.pp.size, layers, chunks), seed)
