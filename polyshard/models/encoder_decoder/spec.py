"""The base spec of encoder-decoders, which are two exchangeable halves over one embedding.

The encoder's blocks write "memory" and the decoder's write "hidden". A pipeline needs to know only
that the decoder's blocks also read "memory".
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE
from polyshard.core.errors import InputError, suggest
from polyshard.core.nn.dropout import Dropout
from polyshard.core.nn.layers import VocabParallelEmbedding, check_ids
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Block
from polyshard.models.costs import AttentionCost
from polyshard.models.spec import Spec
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
    """The place of a stack of layers in its model: the encoder, or the decoder."""

    name: str
    stream: str  # the tensor that it reads and writes
    tokens: Tokens  # gives the batch whose tokens are that tensor's rows
    width: int
    layers: int
    causal: bool
    context: tuple[str, Tokens] | tuple[()] = ()  # the tensor that it attends to, and its rows

    def block(self, path: str, build: Callable[[Mesh], Module], *reads: Any, **rest: Any) -> Block:
        """Return a block of this half, which writes its stream."""

        def shape(batch: Batch) -> tuple[int, int]:
            return self.tokens(batch).tokens, self.width

        return Block(f"{self.name}.{path}", build, reads, self.stream, shape, **rest)

    def dropout(self, path: str, p: float) -> Block:
        return self.block(path, partial(Dropout, p=p), self.stream, self.tokens)


class Scales(NamedTuple):
    """The scales around the embedding that both halves and a tied head share."""

    std: float  # of the initial embedding and head
    after_embedding: float
    before_head: float


class EncoderDecoderSpec(Spec):
    """A model whose every sample has a source for its encoder. The fields have T5's names."""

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
        if self.num_labels:
            raise InputError("an encoder-decoder has no head for sequences; leave num_labels out")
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
        """The token that the decoder reads first."""
        if self.decoder_start_token_id is None:
            return self.pad_token_id or 0
        return self.decoder_start_token_id

    def check_generates(self) -> None:
        """Refuse a decoder that cannot predict one token after another."""
        if self.decoder_mask_type != "causal":
            raise InputError("a decoder that sees ahead cannot generate; use a 'causal' mask type")

    def shift_right(self, labels: Array) -> Array:
        """Return the ids that the decoder reads in order to predict `labels`."""
        ids = np.full(labels.shape, self.start_token, np.int64)
        ids[..., 1:] = labels[..., :-1]
        return np.where(ids == IGNORE, self.pad_token_id or 0, ids)

    def memory(self, batch: Batch) -> Batch:
        """Return the batch whose tokens are the rows of the encoder's output."""
        if self.hidden_steps is None:
            return source(batch)
        return batch.latents(self.hidden_steps)

    def attention_costs(self, batch: Batch) -> list[AttentionCost]:
        features = 2 * self.num_heads * self.head_width
        encoder = partial(AttentionCost, self.num_layers, features, self.memory(batch))
        decoder = partial(AttentionCost, self.decoder_layers, features, batch)
        costs = [
            encoder(causal=self.encoder_mask_type == "causal"),
            decoder(causal=self.decoder_mask_type == "causal"),
            decoder(keys=self.memory(batch)),
        ]
        if self.hidden_steps:  # the latents also attend to the input
            costs.append(encoder(keys=source(batch)))
        return costs

    def layer_cost(self, half: Half, mlp_matrices: int) -> int:
        """Return a layer's multiply-adds with its weights, for one token."""
        attention = 4 * self.num_heads * self.head_width * (2 if half.context else 1)
        return self.d_model * (attention + mlp_matrices * self.d_ff)

    @property
    @abstractmethod
    def scales(self) -> Scales:
        """The embedding's initial deviation, and the factors after it and before the head."""

    @abstractmethod
    def stack(self, half: Half, embed: Callable[[Half], Block]) -> list[Block]:
        """Return this family's blocks for `half`, from its token ids on."""

    def blocks(self) -> list[Block]:
        return self.half_blocks("encoder") + self.half_blocks("decoder")

    def half_blocks(self, name: str) -> list[Block]:
        """Return the blocks of only the "encoder" or only the "decoder"."""
        if name not in HALVES:
            raise InputError(f"unknown half {name!r}; {suggest(str(name), HALVES)}")
        if name == "encoder":
            half = Half(
                name,
                stream="memory",
                tokens=source,
                width=self.width,
                layers=self.num_layers,
                causal=self.encoder_mask_type == "causal",
            )
            return self._encoder_family().stack(half, self._embed)
        half = Half(
            name,
            stream="hidden",
            tokens=_itself,
            width=self.width,
            layers=self.decoder_layers,
            causal=self.decoder_mask_type == "causal",
            context=("memory", self.memory),
        )
        head = self.head("shared", self.scales.std, scale=self.scales.before_head)
        return [*self.stack(half, self._embed), head]

    def _encoder_family(self) -> EncoderDecoderSpec:
        """Return a spec of the encoder's family, with the fields that it shares with this one."""
        family = _ENCODERS[self.encoder_type or self.model_type]
        return family.parse({key: value for key, value in self if key in family.model_fields})

    def _embed(self, half: Half) -> Block:
        def ids(batch: Batch) -> Array:
            return half.tokens(batch).input_ids

        return half.block("embed_tokens", partial(Embedding, spec=self), ids, stored_as="shared")


class Embedding(VocabParallelEmbedding):
    """One half's use of the shared token embedding."""

    def __init__(self, mesh: Mesh, spec: EncoderDecoderSpec) -> None:
        super().__init__(mesh, spec.vocab_size, spec.width, std=spec.scales.std)
        self.scale = spec.scales.after_embedding

    def forward(self, input_ids: Tensor | Array) -> Tensor:
        x = super().forward(input_ids)
        return x if self.scale == 1 else x * self.scale


def source(batch: Batch) -> Batch:
    """Return the batch of the samples' sources."""
    assert batch.source is not None, "every sample of an encoder-decoder has a source"
    return batch.source


def _itself(batch: Batch) -> Batch:
    return batch
