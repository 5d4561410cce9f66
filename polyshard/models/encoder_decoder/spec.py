"""An encoder-decoder is two exchangeable halves over one embedding.

The encoder's blocks write "memory" and the decoder's write "hidden". That the second read the
first is all that a pipeline needs to know.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.errors import InputError, suggest
from polyshard.core.nn.dropout import Dropout
from polyshard.core.nn.layers import VocabParallelEmbedding, check_ids
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Block
from polyshard.models.spec import Spec, count_pairs
from polyshard.settings import Probability

MaskType: TypeAlias = Literal["padding", "causal"]
Tokens: TypeAlias = Callable[[Batch], Batch]
E = TypeVar("E", bound="type[EncoderDecoderSpec]")

HALVES = ("encoder", "decoder")
_ENCODERS: dict[str, type[EncoderDecoderSpec]] = {}


def encoder_family(spec: E) -> E:
    """Make a family's encoder a choice of `encoder_type` for every other family."""
    _ENCODERS[spec.model_type] = spec
    return spec


@dataclass(frozen=True)
class Half:
    """Where a stack of layers sits in its model."""

    name: str
    stream: str  # the tensor that it reads and writes
    tokens: Tokens  # what that tensor's rows are
    width: int
    layers: int
    causal: bool
    context: tuple[str, Tokens] | tuple[()] = ()  # the tensor that it attends to, and its rows

    def block(self, path: str, build: Callable[[Mesh], Module], *reads: Any, **rest: Any) -> Block:
        def shape(batch: Batch) -> tuple[int, int]:
            return self.tokens(batch).tokens, self.width

        return Block(f"{self.name}.{path}", build, reads, self.stream, shape, **rest)

    def dropout(self, path: str, p: float) -> Block:
        return self.block(path, partial(Dropout, p=p), self.stream, self.tokens)


class EncoderDecoderSpec(Spec):
    """The fields that all halves share, under T5's names."""

    has_encoder = True
    aliases = Spec.aliases | {
        "head_dim": "d_kv",
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
    }

    vocab_size: PositiveInt = 32128
    d_model: PositiveInt = 512
    d_kv: PositiveInt | None = None
    d_ff: PositiveInt = 2048
    num_layers: PositiveInt = 6
    num_decoder_layers: PositiveInt | None = None
    num_heads: PositiveInt = 8
    dropout_rate: Probability = 0.1
    layer_norm_epsilon: PositiveFloat = 1e-5
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    eos_token_id: int | list[int] | None = 1
    decoder_start_token_id: NonNegativeInt | None = None
    encoder_type: Literal["seq2seq", "t5", "perceiver"] | None = None
    hidden_steps: PositiveInt | None = None
    encoder_mask_type: MaskType = "padding"
    decoder_mask_type: MaskType = "causal"

    @model_validator(mode="after")
    def _halves_fit(self) -> EncoderDecoderSpec:
        if self.encoder_type == "perceiver" and not self.hidden_steps:
            raise InputError("a perceiver needs hidden_steps, its number of latents, such as 32")
        if self.hidden_steps and self.encoder_type != "perceiver":
            raise InputError("hidden_steps has no effect; set encoder_type to 'perceiver'")
        if self.d_kv is None and self.d_model % self.num_heads:
            raise InputError(
                f"d_model is {self.d_model}, which {self.num_heads} heads do not divide; "
                f"set d_kv, their width, say to {-(-self.d_model // self.num_heads)}"
            )
        check_ids(np.array([self.start_token]), self.vocab_size, "the decoder's start token")
        return self

    @property
    def width(self) -> int:
        return self.d_model

    @property
    def head_width(self) -> int:
        return self.d_kv or self.d_model // self.num_heads

    @property
    def decoder_layers(self) -> int:
        return self.num_decoder_layers or self.num_layers

    @property
    def start_token(self) -> int:
        start = self.decoder_start_token_id
        return self.pad_token_id or 0 if start is None else start

    def source(self, place: int, ids: Array) -> Sample:
        return Sample(place, ids, np.arange(len(ids)), (len(ids),))

    def opening(self, prompt: Array) -> list[int]:
        return [self.start_token]

    def check_generates(self) -> None:
        if self.decoder_mask_type != "causal":
            raise InputError("a decoder that sees ahead cannot generate; use a 'causal' mask type")

    def shift_right(self, labels: Array) -> Array:
        ids = np.full(labels.shape, self.start_token, np.int64)
        ids[..., 1:] = labels[..., :-1]
        return np.where(ids == IGNORE, self.pad_token_id or 0, ids)

    def memory(self, batch: Batch) -> Batch:
        """The rows of the encoder's output."""
        if self.hidden_steps is None:
            return source(batch)
        places = (sample.place for sample in batch.samples for _ in sample.lengths)
        return batch.beside([Sample.blank(place, self.hidden_steps) for place in places])

    def attention_work(self, batch: Batch) -> float:
        memory, causal = self.memory(batch), self.decoder_mask_type == "causal"
        encoder = count_pairs(memory, memory) * (1 if self.encoder_mask_type == "causal" else 2)
        encoder += 2 * count_pairs(memory, source(batch)) if self.hidden_steps else 0
        decoder = count_pairs(batch, batch) * (1 if causal else 2) + 2 * count_pairs(batch, memory)
        pairs = self.num_layers * encoder + self.decoder_layers * decoder
        return self.num_heads * self.head_width * pairs

    def layer_cost(self, half: Half, mlp_matrices: int) -> int:
        attention = 4 * self.num_heads * self.head_width * (2 if half.context else 1)
        return self.d_model * (attention + mlp_matrices * self.d_ff)

    @property
    @abstractmethod
    def scales(self) -> tuple[float, float, float]:
        """The embedding's initial deviation, and the factors after it and before the head."""

    @abstractmethod
    def stack(self, half: Half, embed: Callable[[Half], Block]) -> list[Block]:
        """This family's blocks for `half`, from its token ids on."""

    def blocks(self) -> list[Block]:
        return self.half_blocks("encoder") + self.half_blocks("decoder")

    def half_blocks(self, name: str) -> list[Block]:
        if name not in HALVES:
            raise InputError(f"unknown half {name!r}; {suggest(str(name), HALVES)}")
        if name == "encoder":
            causal = self.encoder_mask_type == "causal"
            half = Half(name, "memory", source, self.width, self.num_layers, causal)
            return self._encoder_family().stack(half, self._embed)
        layers, causal = self.decoder_layers, self.decoder_mask_type == "causal"
        half = Half(name, "hidden", _itself, self.width, layers, causal, ("memory", self.memory))
        std, _, scale = self.scales
        return [*self.stack(half, self._embed), self.head("shared", std, scale)]

    def _encoder_family(self) -> EncoderDecoderSpec:
        family = _ENCODERS[self.encoder_type or self.model_type]
        return family.parse({key: value for key, value in self if key in family.model_fields})

    def _embed(self, half: Half) -> Block:
        def ids(batch: Batch) -> Array:
            return half.tokens(batch).input_ids

        return half.block("embed_tokens", partial(Embedding, spec=self), ids, stored_as="shared")


class Embedding(VocabParallelEmbedding):
    def __init__(self, mesh: Mesh, spec: EncoderDecoderSpec) -> None:
        std, scale, _ = spec.scales
        super().__init__(mesh, spec.vocab_size, spec.width, std=std)
        self.scale = scale

    def forward(self, input_ids: Tensor | Array) -> Tensor:
        x = super().forward(input_ids)
        return x if self.scale == 1 else x * self.scale


def source(batch: Batch) -> Batch:
    assert batch.source is not None, "every sample of an encoder-decoder has a source"
    return batch.source


def _itself(batch: Batch) -> Batch:
    return batch
