"""What every model's description has in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Literal, TypeAlias, get_args

from pydantic import PositiveInt

from polyshard.core.backend import Array, Shape, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.errors import InputError
from polyshard.core.nn.heads import LMHead
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Block
from polyshard.models.rope_scaling import (
    ORIGINAL,
    RopeScaling,
    with_lengths,
)
from polyshard.settings import Settings

Activation: TypeAlias = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish"]

# From Hugging Face's name for an activation to the backend's, where they differ.
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}


def activation(mesh: Mesh, name: Activation) -> Callable[[Tensor], Tensor]:
    function: Callable[[Tensor], Tensor] = getattr(mesh.backend, _ACTIVATIONS.get(name, name))
    return function


def gated(mesh: Mesh, name: Activation) -> Callable[[Tensor], Tensor]:
    """act(gate) * up, of the two side by side."""
    ops, act = mesh.backend, activation(mesh, name)

    def composed(x: Tensor) -> Tensor:
        gate, up = ops.split(x, [x.shape[-1] // 2] * 2, -1)
        return act(gate) * up

    return ops.swiglu if name in ("silu", "swish") else composed


def input_ids(batch: Batch) -> Array:
    return batch.input_ids


def position_ids(batch: Batch) -> Array:
    return batch.position_ids


def count_pairs(queries: Batch, keys: Batch) -> int:
    """Count the pairs of a token of `queries` and one of the same sequence in `keys`."""
    return sum(a * b for a, b in zip(queries.lengths, keys.lengths, strict=True))


def count_pairs_within(batch: Batch, window: int | None) -> int:
    """Count the pairs of tokens in one sequence, less those that a window keeps apart."""
    return sum(n * n - max(n - (window or n), 0) ** 2 for n in batch.lengths)


class Spec(Settings):
    """A model's hyperparameters, under Hugging Face's names and with its defaults."""

    model_type: ClassVar[str]
    architecture: ClassVar[str] = ""  # its class in transformers, if it has one
    prefix: ClassVar[str] = ""  # of weight names; a checkpoint without the head lacks it
    positions_field: ClassVar[str] = ""  # none if any length will do
    aliases: ClassVar[dict[str, str]] = {}  # other names of fields
    has_encoder: ClassVar[bool] = False  # so that every sample has a source
    takes_cp: ClassVar[bool] = False  # its tokens meet only in causal attention without a bias
    # Settings that change the mathematics, each with the only value that is implemented.
    fixed: ClassVar[dict[str, Any]] = {"quantization_config": None, "is_causal": True}
    # Keys of its config.json that change nothing, beyond those that any config may have.
    harmless: ClassVar[frozenset[str]] = frozenset()
    token_ids: ClassVar[dict[str, int]] = {}  # what a config.json means by leaving these out
    # From the end of a weight's name to that in files, where they differ. A tuple has the parts of
    # one expert's matrix, which are tensors of their own there, with "{}" for its number.
    in_files: ClassVar[dict[str, str | tuple[str, ...]]] = {}

    vocab_size: PositiveInt
    tie_word_embeddings: bool
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        fixed = {key: only for key, only in cls.fixed.items() if key not in cls.model_fields}
        for key, only in fixed.items():
            if values.get(key) not in (only, None, {}):
                works = "leave it out" if only is None else f"only {only!r} is"
                raise InputError(f"{key} is {values[key]!r}, which is not supported; {works}")
        values = {key: value for key, value in values.items() if key not in fixed}
        for alias in sorted(cls.aliases.keys() & values.keys()):
            value, field = values.pop(alias), cls.aliases[alias]
            if values.setdefault(field, value) != value:
                raise InputError(f"{alias} and {field} are one setting, and differ; keep one")
        return values

    @classmethod
    def completed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        fields, values = cls.model_fields, dict(values)
        known = {name: field.default for name, field in fields.items()} | values
        for name, table in cls.rope_tables(values).items():
            values[name] = with_lengths(table, known.get(cls.positions_field), known.get(ORIGINAL))
            if ORIGINAL in values[name] and ORIGINAL not in fields:
                values.pop(ORIGINAL, None)
        return values

    @classmethod
    def rope_tables(cls, values: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
        """Those of `values` that are to become a `RopeScaling`."""
        return {
            name: table
            for name, field in cls.model_fields.items()
            if RopeScaling in (field.annotation, *get_args(field.annotation))
            and isinstance(table := values.get(name), Mapping)
        }

    @classmethod
    def overridden(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """A stored model's fields, with those that a user has `given`."""
        return {**stored, **cls.normalise(given)}

    @classmethod
    def implied(
        cls, config: Mapping[str, Any], tensors: Callable[[], Collection[str]]
    ) -> dict[str, Any]:
        """The fields that a saved config leaves to the names of the tensors beside it."""
        return {}

    @classmethod
    def skips_tensor(cls, name: str, fields: Mapping[str, Any]) -> bool:
        """Whether a stored tensor belongs to a part that transformers does not load either."""
        return False

    def with_untied_head(self) -> Spec:
        """The same model, whose head is a tensor of its own."""
        return self.model_copy(update={"tie_word_embeddings": False})

    @property
    def published_keys(self) -> dict[str, Any]:
        """Keys of published configs that are not fields, but that other programs read."""
        return {}

    def huggingface_config(self) -> dict[str, Any]:
        """Return its fields as a config.json that both transformers 4 and 5 read."""
        if not self.architecture:
            raise InputError(f"transformers has no {self.model_type} model; use the checkpoint")
        return self.model_dump() | {
            "model_type": self.model_type,
            "architectures": [self.architecture],
        }

    def multiply_adds(self, batch: Batch) -> float:
        """The multiply-adds of a forward pass's matmuls."""
        rows = ((block.cost, block.shape(batch)) for block in self.blocks() if block.shape)
        weights = sum(cost * (shape[0] if shape else batch.target_count) for cost, shape in rows)
        return weights + self.attention_work(batch)

    def attention_work(self, batch: Batch) -> float:
        """Multiply-adds of all layers' scores and weighted sums, without what a mask hides."""
        return (
            sum(block.is_layer for block in self.blocks()) * self.width * count_pairs(batch, batch)
        )

    @abstractmethod
    def blocks(self) -> list[Block]: ...

    @property
    @abstractmethod
    def width(self) -> int:
        """The width of the residual stream."""

    def half_blocks(self, name: str) -> list[Block]:
        """The blocks of only the "encoder" or only the "decoder"."""
        raise InputError(f"half is {name!r}, and {self.model_type} has no halves; leave it out")

    def shift_right(self, labels: Array) -> Array:
        """What the decoder reads when it is to predict `labels` from a source."""
        raise NotImplementedError

    def source(self, place: int, ids: Array) -> Sample | None:
        """The sequence that the encoder reads for a sample, if there is an encoder."""
        return None

    def opening(self, prompt: Array) -> list[int]:
        """The decoder's tokens before the first that it generates for `prompt`."""
        return list(prompt.tolist())

    def check_generates(self) -> None:
        """Refuse a model that cannot predict one token after another."""

    def check_takes_states(self) -> None:
        """Refuse a decoder that cannot attend to states from elsewhere."""
        raise InputError(
            f"this {self.model_type} takes no encoder_hidden_states; leave them out, or use a "
            "GPT-2 with add_cross_attention"
        )

    def check_length(self, length: int, what: str) -> None:
        if length > self.longest:
            raise InputError(
                f"{what} is {length}, beyond the model's {self.longest} positions "
                f"({self.positions_field}); use {self.longest} or fewer"
            )

    @property
    def positions(self) -> int:
        return int(getattr(self, self.positions_field, 2**31))

    @property
    def rope_scalings(self) -> list[RopeScaling]:
        return [value for _, value in self if isinstance(value, RopeScaling)]

    @property
    def longest(self) -> int:
        """The longest sequence that it takes: its `positions`, or what RoPE stretches them to."""
        return max([self.positions, *(each.reach(self.positions) for each in self.rope_scalings)])

    @property
    def end_tokens(self) -> list[int]:
        ends = self.eos_token_id
        return [ends] if isinstance(ends, int) else ends or []

    def hidden(self, batch: Batch) -> Shape:
        return batch.tokens, self.width

    def head(
        self,
        embedding: str,
        std: float,
        scale: float = 1,
        padding: int | None = None,
        cap: float | None = None,
        bias: bool = False,
    ) -> Block:
        """If it is tied, a copy on another stage must start as `embedding` does."""
        zero_row = (
            padding % self.vocab_size if self.tie_word_embeddings and padding is not None else None
        )
        return Block(
            "lm_head",
            lambda mesh: LMHead(
                mesh,
                self.width,
                self.vocab_size,
                std,
                scale=scale,
                cap=cap,
                bias=bias,
                zero_row=zero_row,
            ),
            reads=("hidden", "batch"),
            writes="output",
            shape=lambda batch: (batch.tokens, self.vocab_size) if batch.targets is None else (),
            cost=self.width * self.vocab_size,
            stored_as=embedding if self.tie_word_embeddings else None,
            unshared=("bias",),
        )
