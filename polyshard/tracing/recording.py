"""Building a model a second time on symbols, and running its blocks once to get their program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.step import Step
from polyshard.core.errors import InputError
from polyshard.core.nn.module import walk
from polyshard.core.parallel.layout import Layout
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Placement, TokenInput
from polyshard.lora.adapter import adapter_of
from polyshard.models.encoder_decoder.model import EncoderDecoder
from polyshard.models.interface.model import Model
from polyshard.tracing.batch import GraphBatch
from polyshard.tracing.forms import give_forms
from polyshard.tracing.program import Program
from polyshard.tracing.recorder import Recorder, recorded
from polyshard.tracing.symbols import Shapes, Symbol, Untraceable, where

# The symbols' two examples. They only tell which sizes follow the input, so they lie far apart.
_BATCHES, _SHORT, _LONG = (7, 11), 5, 65521


@dataclass(frozen=True)
class Input:
    """An argument of the forward pass, which is [batch, length]."""

    ids: str  # the argument whose shape it has
    default: float | None = None  # its value for every token, if it may be left out

    @property
    def is_integer(self) -> bool:
        """Whether the program reads it as integers. It reads any other as floats."""
        return not isinstance(self.default, float)


@dataclass(frozen=True)
class Recording:
    """A model's program, and a description of all that it reads."""

    program: Program
    inputs: Mapping[str, Input]
    weights: Mapping[str, list[str]]  # the paths of each, by the program's name for it
    constants: Mapping[str, Array]
    twin: Model  # the model on symbols
    written: Mapping[str, Tensor]  # the first tensor that each block writes, by the block's path


def record(model: Model) -> Recording:
    """Write down the forward pass that `model` has on one rank, in evaluation."""
    ops, inputs = Recorder(), _inputs_of(model)
    twin = recorded(f"this {model.spec.model_type}", _twin, model, ops)
    given = _symbols(ops, inputs, min(model.spec.longest, _LONG))
    given = _within_choices(model, given)
    extras = {name: given[name] for name in model.token_inputs}
    step = Step(dropout="off", as_base_model=model.current.is_conversion_off)
    batch, wanted = _batch(ops, step, given, "", extras), "output"
    if model.traits.mixes_by_position:
        batch.count_from_first_token()
    if "decoder_input_ids" in given:
        batch = _batch(ops, step, given, "decoder_", {}, source=batch)
    elif isinstance(model, EncoderDecoder):  # its encoder alone
        batch, wanted = batch.latents(1, source=batch), "memory"

    tensors: dict[str, Tensor] = {"batch": batch}
    written = {}
    for block in twin.placement.routes(wanted)[0].blocks:
        tensors |= recorded(block.path, twin.run_block, block, batch, tensors)
        written[block.path] = tensors[block.outputs[0]]
    if wanted == "memory":
        batch = model.memory_of(batch)  # type: ignore[arg-type, assignment]
    result = recorded(list(written)[-1], _as_output, batch, tensors[wanted])

    program = Program(ops.trace.instructions, result)
    weights: dict[str, list[str]] = {}
    for path, layer in walk(ops, twin, ""):
        for leaf in layer.shardings:
            weights.setdefault(ops.name_of(getattr(layer, leaf)), []).append(f"{path}.{leaf}"[1:])
    read = set(program.given)
    constants = {name: x for name, x in ops.trace.constants.items() if name in read}
    return Recording(program, inputs, weights, constants, twin, written)


def _twin(model: Model, ops: Recorder) -> Model:
    """Return the model on symbols, with its adapter as it is now, and no matrix in NF4."""
    paths = {block.path for block in model.placement.blocks}  # it may be one half of the spec's
    blocks = [block for block in model.spec.blocks() if block.path in paths]
    frozen = model.placement.frozen
    if adapter := adapter_of(model):
        frozen = frozen._replace(conversion=replace(adapter, quantised=()))
    placement = Placement(blocks, 1, frozen=frozen)
    twin = Model(Mesh.of(ops, Layout()), model.spec, placement, model.seed)
    twin.eval()
    give_forms(twin)
    return twin


def _inputs_of(model: Model) -> dict[str, Input]:
    """Return the arguments of the model's traceable form, in their order."""
    inputs = {"input_ids": Input("input_ids"), "attention_mask": Input("input_ids", 1.0)}
    if isinstance(model, EncoderDecoder):
        if not model.has_half("encoder"):
            raise InputError("a decoder without its encoder cannot be traced; load both halves")
        if model.has_half("decoder"):
            inputs["decoder_input_ids"] = Input("decoder_input_ids")
            inputs["decoder_attention_mask"] = Input("decoder_input_ids", 1.0)
    return inputs | {name: Input("input_ids", x) for name, x in model.token_inputs.items()}


def _symbols(ops: Recorder, inputs: Mapping[str, Input], longest: int) -> dict[str, Symbol]:
    """Return a symbol for each input, in int64 or fp32 whatever type the caller gives."""
    short = min(_SHORT, longest // 2)
    lengths = {"input_ids": (short, longest), "decoder_input_ids": (short - 1, longest - 1)}
    symbols = {}
    for name, each in inputs.items():
        shapes: Shapes = tuple(zip(_BATCHES, lengths[each.ids], strict=True))
        like = ops.tensor(np.zeros(1, int if each.is_integer else float))
        x = ops.trace.given(name, shapes, like.kind)
        symbols[name] = x.call("cast", x, like)
    return symbols


def _within_choices(model: Model, symbols: Mapping[str, Symbol]) -> dict[str, Symbol]:
    """Have a per-token input outside its choices give NaN, as an id outside the vocabulary does."""
    given = dict(symbols)
    for read in (read for block in model.placement.blocks for read in block.reads):
        if isinstance(read, TokenInput) and read.choices is not None:
            is_valid = (given[read.name] >= 0) & (given[read.name] < read.choices)
            given[read.name] = given[read.name] * is_valid
            given["input_ids"] = where(is_valid, given["input_ids"], -1)
    return given


def _batch(
    ops: Recorder,
    step: Step,
    given: Mapping[str, Symbol],
    prefix: str,
    extras: Mapping[str, Symbol],
    source: GraphBatch | None = None,
) -> GraphBatch:
    ids, mask = given[f"{prefix}input_ids"], given[f"{prefix}attention_mask"]
    # A mask's value other than 0 and 1 becomes an id outside the vocabulary, and so gives NaN.
    return GraphBatch(
        ops, step, where(mask == 1, ids, -1), ops.cast(mask != 0, ids), extras, source
    )


def _as_output(batch: GraphBatch, result: Symbol) -> Tensor:
    """Lay out the last block's rows, one for each token or for each sequence, as a call does."""
    counts = tuple(shape[0] for shape in result.shapes)
    rows = result.reshape([result.shape[0], -1])
    if counts == batch.tokens.values:
        return batch.padded(rows)
    if counts == batch.count.values:
        return batch.by_sequence(rows)
    raise Untraceable("gives neither a row for each token nor one for each sequence; give either")
