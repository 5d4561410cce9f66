"""The base class of a model's description, and helpers for writing its blocks."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Literal, TypeAlias

from pydantic import PositiveInt, SerializerFunctionWrapHandler, model_serializer, model_validator

from polyshard.core.backend import Array, Backend, Shape, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.nn.label_losses import Problem
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Block, TokenInput
from polyshard.models.costs import AttentionCost, count_multiply_adds
from polyshard.models.heads import Body, HeadChoice, LanguageModelling, SequenceClassification
from polyshard.models.rope_scaling import RopeScaling
from polyshard.models.spelling.files import Spelling
from polyshard.models.spelling.keys import without_aliases, without_fixed
from polyshard.models.spelling.rope import with_rope_lengths
from polyshard.settings import Settings

Activation: TypeAlias = Literal[
    "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2", "silu", "swish"
]

# The backend's name for each activation that Hugging Face calls otherwise.
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}

CLASSIFIER_FIELDS = "num_labels", "id2label", "problem_type"


def activation(mesh: Mesh, name: Activation) -> Callable[[Tensor], Tensor]:
    """Return the backend's function for an activation that Hugging Face calls `name`."""
    if name == "relu2":
        return partial(_squared_relu, mesh.backend)
    return partial(_call, mesh.backend, _ACTIVATIONS.get(name, name))


def _squared_relu(ops: Backend, x: Tensor) -> Tensor:
    y = ops.relu(x)
    return y * y


def _call(ops: Backend, method: str, x: Tensor) -> Tensor:
    """Call a method that is looked up now, since a capture puts its own in the backend's place."""
    return getattr(ops, method)(x)


def gated(mesh: Mesh, name: Activation) -> Callable[[Tensor], Tensor]:
    """Return the function act(gate) * up, of a tensor that has the gate and up side by side."""
    ops = mesh.backend
    act = activation(mesh, name)

    def composed(x: Tensor) -> Tensor:
        gate, up = ops.split(x, [x.shape[-1] // 2] * 2, -1)
        return act(gate) * up

    return partial(_call, ops, "swiglu") if name in ("silu", "swish") else composed


def input_ids(batch: Batch) -> Array:
    return batch.input_ids


def position_ids(batch: Batch) -> Array:
    return batch.position_ids


def token_input(name: str, default: float = 0, choices: int | None = None) -> TokenInput:
    """Return a block's read of a value for each token, which calls and rows give as `name`."""
    return TokenInput(name, default, choices)


class Spec(Settings):
    """A model's hyperparameters and its blocks. Fields have Hugging Face's names and defaults."""

    model_type: ClassVar[str]
    prefix: ClassVar[str] = ""  # of the body's paths; files without a head may lack it
    positions_field: ClassVar[str] = ""  # the field that limits a sequence's length, if any does
    has_encoder: ClassVar[bool] = False  # whether each sample has a source for an encoder to read
    takes_cp: ClassVar[bool] = True  # False refuses cp even where its `Traits` would allow it

    # These say how files spell the model. `spelling` has the rules that no table can state.
    spelling: ClassVar[Spelling] = Spelling()
    architecture: ClassVar[str] = ""  # its class in transformers, if it has one
    aliases: ClassVar[dict[str, str]] = {}  # other names of fields
    # Settings that change the mathematics, each with the only value that is implemented.
    fixed: ClassVar[dict[str, Any]] = {"quantization_config": None, "is_causal": True}
    # Keys of its config.json that change nothing, beyond those that any config may have.
    harmless: ClassVar[frozenset[str]] = frozenset()
    token_ids: ClassVar[dict[str, int]] = {}  # what a config.json means by leaving these out
    # The end of a weight's name in files, by its end here, where they differ. A tuple has the parts
    # of one expert's matrix, which are tensors of their own there, with "{}" for its number.
    in_files: ClassVar[dict[str, str | tuple[str, ...]]] = {}

    vocab_size: PositiveInt
    tie_word_embeddings: bool
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    # A model with `num_labels` classifies sequences. Any other model's dump has none of these.
    num_labels: PositiveInt | None = None
    id2label: list[str] | None = None  # the labels' names, in order
    problem_type: Problem | None = None

    @model_serializer(mode="wrap")
    def _without_unset_head(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        values = dump(self).items()
        return {key: x for key, x in values if x is not None or key not in CLASSIFIER_FIELDS}

    @model_validator(mode="after")
    def _labels_fit(self) -> Spec:
        if self.num_labels is None and (self.id2label or self.problem_type):
            raise InputError("id2label and problem_type describe a classifier; set num_labels too")
        if self.id2label is not None and len(self.id2label) != self.num_labels:
            raise InputError(
                f"id2label has {len(self.id2label)} name(s), and num_labels is {self.num_labels}; "
                "give a name for each label"
            )
        if self.num_labels == 1 and self.problem_type == "single_label_classification":
            raise InputError("a choice among 1 label has no loss; set num_labels to 2 or more")
        return self

    # The blocks

    @abstractmethod
    def blocks(self) -> list[Block]:
        """Return the model's blocks in order. The last is the one that `head` makes."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The width of the residual stream."""

    def hidden(self, batch: Batch) -> Shape:
        """Return the shape of the residual stream."""
        return batch.tokens, self.width

    @property
    def head_choice(self) -> HeadChoice:
        """The kind of head that the model ends in."""
        if self.num_labels is None:
            return LanguageModelling()
        return SequenceClassification(self.num_labels, self.pad_token_id, self.problem_type)

    @property
    def token_inputs(self) -> dict[str, float]:
        """The default of each `token_input` that its blocks read, by name."""
        return {name: x for block in self.blocks() for name, x in block.token_inputs.items()}

    @property
    def given_embedding_gain(self) -> float:
        """The factor of `inputs_embeds`, if transformers scales outside its embedding module."""
        return 1

    def head(
        self,
        embedding: str,
        std: float,
        scale: float = 1,
        padding: int | None = None,
        cap: float | None = None,
        bias: bool = False,
    ) -> Block:
        """Return the block of `head_choice`, for a body whose token embedding is at that path."""
        body = Body(
            width=self.width,
            std=std,
            vocab_size=self.vocab_size,
            tied_to=embedding if self.tie_word_embeddings else None,
            padding=padding,
            logit_scale=scale,
            logit_cap=cap,
            logit_bias=bias,
        )
        return self.head_choice.block(body)

    def with_untied_head(self) -> Spec:
        """Return the same model, with a head that has a weight of its own."""
        return self.model_copy(update={"tie_word_embeddings": False})

    # Lengths and tokens

    @property
    def positions(self) -> int:
        """The number of positions that the config states, before any RoPE scaling."""
        return int(getattr(self, self.positions_field, 2**31))

    @property
    def rope_scalings(self) -> list[RopeScaling]:
        return [value for _, value in self if isinstance(value, RopeScaling)]

    @property
    def longest(self) -> int:
        """The longest sequence allowed: `positions`, or the length that RoPE stretches them to."""
        return max([self.positions, *(each.reach(self.positions) for each in self.rope_scalings)])

    def check_length(self, length: int, what: str) -> None:
        if length > self.longest:
            raise InputError(
                f"{what} is {length}, beyond the model's {self.longest} positions "
                f"({self.positions_field}); use {self.longest} or fewer"
            )

    @property
    def end_tokens(self) -> list[int]:
        if isinstance(self.eos_token_id, int):
            return [self.eos_token_id]
        return self.eos_token_id or []

    # Cost, which `costs.py` counts

    def attention_costs(self, batch: Batch) -> list[AttentionCost]:
        """Describe the model's attention. By default every layer's is causal, at the full width."""
        layers = sum(block.is_layer for block in self.blocks())
        return [AttentionCost(layers, 2 * self.width, batch, causal=True)]

    def multiply_adds(self, batch: Batch) -> float:
        """Count the multiply-adds of a forward pass's matmuls."""
        return count_multiply_adds(self.blocks(), self.attention_costs(batch), batch)

    # Configs, which `spelling/` translates

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        fixed = {key: only for key, only in cls.fixed.items() if key not in cls.model_fields}
        return without_aliases(without_fixed(values, fixed), cls.aliases)

    @classmethod
    def completed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(values.get("id2label"), list) and values.get("num_labels") is None:
            values = {**values, "num_labels": len(values["id2label"])}
        return with_rope_lengths(cls, values, cls.positions_field)

    def huggingface_config(self) -> dict[str, Any]:
        """Return the model's config.json, or refuse a model that transformers lacks."""
        return self.spelling.config(self)
