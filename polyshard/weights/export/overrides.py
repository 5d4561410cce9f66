"""Finding the overridden fields that make a run's logits differ from those of its base."""

from __future__ import annotations

import re

from polyshard.models import Spec
from polyshard.models.decoder import DecoderSpec

_MAY_DIFFER = re.compile(
    r""".*(_token_id|dropout|pdrop|dropout_rate|jitter_noise) | initializer_.*  # not in the logits
    | max_position_embeddings  # where RoPE depends on it, so does its table of settings
    | id2label | problem_type
    | vocab_size | tie_word_embeddings | num_labels  # the exported tensors make up for these
    | .*intermediate_size | n_inner | num_decoder_layers  # the base's shapes leave these no choice
    | mlp_only_layers | decoder_sparse_step | first_k_dense_replace | moe_layer_.*
    """,
    re.VERBOSE,
)
_SAME_ACTIVATION = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new"}


def changed_fields(ours: Spec, base: Spec) -> list[str]:
    """Return the fields in which the two differ, without those that cannot change the logits."""
    ours, base = ours.with_untied_head(), base.with_untied_head()
    if type(ours) is not type(base):
        return ["model_type"]
    return [
        key
        for key in type(ours).model_fields
        if getattr(ours, key) != getattr(base, key)
        and not _MAY_DIFFER.fullmatch(key)
        and _effect(ours, key, ours.longest) != _effect(base, key, ours.longest)
    ]


def _effect(spec: Spec, key: str, longest: int) -> object:
    """Return the effective value of a field, since several of its values may mean the same."""
    if isinstance(spec, DecoderSpec):
        layers = range(spec.num_hidden_layers)
        if re.fullmatch("(no_)?rope_(theta|scaling|local|layer).*", key):
            return [_rope(spec, layer) for layer in layers]
        if "window" in key or key == "layer_types":
            return [min(spec.window_of(layer) or longest, longest) for layer in layers]
    value = spec.huggingface_config().get(key, getattr(spec, key))  # with any default worked out
    return _SAME_ACTIVATION.get(value, value) if isinstance(value, str) else value


def _rope(spec: DecoderSpec, layer: int) -> object:
    """Return a layer's theta and scaling. A scaling of the default type is the same as none."""
    theta, scaling = spec.rope_of(layer) or (None, None)
    return theta, scaling if scaling and scaling.rope_type != "default" else None
