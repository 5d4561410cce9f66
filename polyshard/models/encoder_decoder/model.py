"""An encoder-decoder as its user calls it: whole, or one half at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, Sample, shift
from polyshard.core.errors import InputError
from polyshard.core.nn.layers import check_ids
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec
from polyshard.models.interface import padding
from polyshard.models.interface.model import Model, Places
from polyshard.models.interface.output import Output
from polyshard.models.interface.padding import (
    in_use,
    read_ids,
    read_ids_or_embeds,
    read_mask,
    read_states,
)


class EncoderDecoder(Model):
    """An encoder-decoder, or one half of one, which takes the arguments of transformers' models.

    Each mask is [batch, keys] or [batch, queries, keys], and 1 where attention is allowed.
    """

    spec: EncoderDecoderSpec
    state_fields: Mapping[str, str] = {
        "memory": "encoder_hidden_states",
        "hidden": "decoder_hidden_states",
    }

    def read_call(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        *,
        cross_attention_mask: Tensor | None = None,
        encoder_outputs: Tensor | Output | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        next_token_loss: bool = False,
        encoder_only: bool = False,
        output_hidden_states: bool = False,
    ) -> tuple[Batch, Places]:
        decoding = decoder_input_ids, decoder_attention_mask, cross_attention_mask, labels
        embeds = decoder_inputs_embeds
        if next_token_loss or any(x is not None for x in (*decoding, embeds, encoder_outputs)):
            if encoder_only:
                raise InputError("encoder_only takes input_ids and attention_mask; drop the rest")
            self.check_half("decoder")
        elif encoder_only or not self.has_half("decoder"):
            return self._for_encoder(input_ids, inputs_embeds, attention_mask)

        if embeds is not None:
            if next_token_loss:
                raise InputError("next_token_loss needs decoder_input_ids; give labels instead")
            width = self.spec.width
            decoder_input_ids = read_ids_or_embeds(
                self.ops, decoder_input_ids, embeds, width, "decoder_"
            )
        samples, real = self._targets(
            decoder_input_ids, decoder_attention_mask, labels, next_token_loss, output_hidden_states
        )
        given = {} if embeds is None else self._embedded("decoder.embed_tokens", embeds, real)
        places = {"output": real, "hidden": real}
        masks = attention_mask, cross_attention_mask
        if encoder_outputs is not None:
            states = getattr(encoder_outputs, "encoder_last_hidden_state", encoder_outputs)
            samples, given["memory"] = self._with_states(samples, real, states, *masks)
            return self._batch(samples, given), places
        ids, seen = self._input(input_ids, inputs_embeds, attention_mask)
        samples, kept = self._with_input(samples, real, ids, seen, cross_attention_mask)
        if inputs_embeds is not None:
            given |= self._embedded("encoder.embed_tokens", inputs_embeds, kept)
        return self._batch(samples, given), places | {"memory": self._memory_places(kept)}

    def _for_states(self, named: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**named, "output_hidden_states": True}

    def memory_of(self, batch: Batch) -> Batch:
        return self.spec.memory(batch)

    def encode(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return the encoder's output, [batch, length or hidden_steps, width], 0 at padding."""
        return self(input_ids, attention_mask, encoder_only=True).encoder_last_hidden_state

    def decode(
        self, encoder_outputs: Tensor, attention_mask: Tensor | None = None, **decoder: Any
    ) -> Output:
        """Run the decoder on an encoder's output. `decoder` has a call's other arguments."""
        output: Output = self(None, attention_mask, encoder_outputs=encoder_outputs, **decoder)
        return output

    def has_half(self, name: str) -> bool:
        """Return whether any stage has blocks of the "encoder", or of the "decoder"."""
        return any(block.path.startswith(f"{name}.") for block in self.placement.blocks)

    def check_half(self, name: str) -> None:
        """Refuse a model that was built without that half."""
        if not self.has_half(name):
            other = "decode" if name == "encoder" else "encode"
            raise InputError(f"this model has no {name}; call its {other}, or load both halves")

    def _for_encoder(
        self, input_ids: Tensor | None, embeds: Tensor | None, mask: Tensor | None
    ) -> tuple[Batch, Places]:
        """Return a batch that wants only the encoder's output, and the mask of that output."""
        ids, seen = self._input(input_ids, embeds, mask)
        real = in_use(seen)
        starts = np.ones([len(ids), 1], bool)  # each row has one blank token for the decoder
        samples = padding.with_sources(
            [Sample.blank(i, 1) for i in range(len(ids))],
            starts,
            self._samples(ids, real, seen),
            real,
            real[:, None],
        )
        given = {} if embeds is None else self._embedded("encoder.embed_tokens", embeds, real)
        return self._batch(samples, given, wanted="memory"), {"memory": self._memory_places(real)}

    def _memory_places(self, real: Array) -> Array:
        """Return the places of the encoder's output, for the real tokens of its input."""
        steps = self.spec.hidden_steps
        return real.any(1, keepdims=True).repeat(steps, 1) if steps else real

    def _input(
        self, input_ids: Tensor | None, embeds: Tensor | None, mask: Tensor | None
    ) -> tuple[Array, Array]:
        """Check the encoder's ids and mask, and return them as arrays."""
        self.check_half("encoder")
        if input_ids is None and embeds is None:
            raise InputError("there is nothing to encode; give input_ids or encoder_outputs")
        ids = read_ids_or_embeds(self.ops, input_ids, embeds, self.spec.width)
        rows, length = ids.shape
        queries = None if self.spec.hidden_steps else length  # latents all see the same
        return ids, read_mask(self.ops, "attention_mask", mask, rows, queries, length)

    def _targets(
        self,
        ids: Tensor | None,
        mask: Tensor | None,
        labels: Tensor | None,
        from_ids: bool,
        keeps_all: bool,
    ) -> tuple[list[Sample], Array]:
        """Return the decoder's samples and its real tokens. `from_ids` makes labels of the ids."""
        ops = self.ops
        spec = self.spec
        if from_ids and labels is not None:
            raise InputError("labels and next_token_loss each define the loss; give one")
        if ids is None and labels is None:
            raise InputError("the decoder has no input; give decoder_input_ids or labels")
        ids = None if ids is None else read_ids(ops, "decoder_input_ids", ids)
        if labels is not None:
            labels = read_ids(ops, "labels", labels, None if ids is None else ids.shape)
            check_ids(labels[labels != IGNORE], spec.vocab_size, "label")
        ids = spec.shift_right(np.asarray(labels)) if ids is None else ids
        rows, length = ids.shape
        seen = read_mask(ops, "decoder_attention_mask", mask, rows, length, length)
        if from_ids:
            labels = shift(np.where(seen.any(1) & (ids != spec.pad_token_id), ids, IGNORE))
        real = in_use(seen)
        check_ids(ids[real], spec.vocab_size, "token id")
        if labels is not None and spec.decoder_mask_type == "causal" and not keeps_all:
            # What follows a row's last target cannot change the loss.
            is_first = real.cumsum(1) == 1
            counted = real & ((labels != IGNORE) | is_first)
            real = real & (counted[:, ::-1].cumsum(1)[:, ::-1] > 0)
        return self._samples(ids, real, seen, labels), real

    def _samples(
        self, ids: Array, real: Array, seen: Array, targets: Array | None = None
    ) -> list[Sample]:
        check_ids(ids[real], self.spec.vocab_size, "token id")
        self.spec.check_length(int(real.nonzero()[1].max()) + 1, "the sequence length")
        return [
            Sample(
                i,
                ids[i, at],
                np.flatnonzero(at),
                lengths=(int(at.sum()),),
                targets=None if targets is None else targets[i, at].astype(np.int64),
                mask=padding.cut(seen[i], at, at),
            )
            for i, at in enumerate(real)
        ]

    def _with_input(
        self, samples: list[Sample], real: Array, ids: Array, seen: Array, cross_mask: Tensor | None
    ) -> tuple[list[Sample], Array]:
        """Return the samples with their sources, and the places of those sources' tokens."""
        if len(ids) != len(real):
            raise InputError(f"input_ids has {len(ids)} row(s); give the decoder's {len(real)}")
        crossed = self._crossed(cross_mask, real, seen)
        kept = (seen.any(1) | crossed.any(1)) & real.any(1, keepdims=True)
        sources = self._samples(ids, kept, seen)
        return padding.with_sources(samples, real, sources, kept, crossed), kept

    def _with_states(
        self,
        samples: list[Sample],
        real: Array,
        states: Tensor,
        mask: Tensor | None,
        cross_mask: Tensor | None,
    ) -> tuple[list[Sample], Tensor]:
        rows, keys, _ = read_states("encoder_outputs", states, len(real), self.spec.width)
        steps = self.spec.hidden_steps
        if steps not in (None, keys):
            raise InputError(f"encoder_outputs has {keys} steps; give all {steps} latents")
        seen = read_mask(self.ops, "attention_mask", None if steps else mask, rows, keys, keys)
        crossed = self._crossed(cross_mask, real, seen)
        return padding.with_states(self.ops, samples, real, states, crossed)

    def _crossed(self, mask: Tensor | None, real: Array, seen: Array) -> Array:
        """Return the cross-attention mask. By default the decoder sees what the encoder does."""
        if mask is None:
            return np.asarray(seen.any(1, keepdims=True))
        if self.spec.hidden_steps:
            raise InputError("the decoder sees all latents; leave cross_attention_mask out")
        rows, queries = real.shape
        return read_mask(self.ops, "cross_attention_mask", mask, rows, queries, seen.shape[2])
