"""The entry point, `polyshard.traceable`."""

from typing import Any

from polyshard.core.errors import InputError
from polyshard.models.interface.model import Model
from polyshard.tracing.module import native_module
from polyshard.tracing.recording import record
from polyshard.tracing.verifying import verify
from polyshard.tracing.weights import check_as_built, whole_weights


def traceable(model: Model) -> Any:
    """Return `model` as a native module on one rank, whose forward pass a framework can trace.

    It computes `(input_ids, attention_mask) -> logits` without dropout. An encoder-decoder's also
    takes `decoder_input_ids` and `decoder_attention_mask`, and any per-token inputs come last.
    It shares the model's weights. It has a copy if ranks divide them, and a dequantised copy if
    some are in 4 bits. Every rank calls this.
    """
    if not isinstance(model, Model):
        raise InputError(
            "traceable takes a model from polyshard.load or polyshard.build, not a "
            f"{type(model).__name__}; give it that model, without any wrapper around it"
        )
    recording = record(model)
    model.mesh.world.together(lambda: check_as_built(model, recording.twin))
    weights = whole_weights(model, recording)
    module = native_module(model.ops, recording, weights)
    verify(module, model, recording, weights)
    return module
