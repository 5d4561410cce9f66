"""What every model's description has in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, TypeAlias

from pydantic import NonNegativeFloat, PositiveInt

from polyshard.core.backend import Shape, Tensor
from polyshard.core.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.loss import LMHead
from polyshard.core.mesh import Mesh
from polyshard.core.placement import Block
from polyshard.core.settings import Settings

Activation: TypeAlias = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish"]

# From Hugging Face's name for an activation to the backend's, where they differ.
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}


def activation(mesh: Mesh, name: Activation) -> Callable[[Tensor], Tensor]:
    function: Callable[[Tensor], Tensor] = getattr(mesh.backend, _ACTIVATIONS.get(name, name))
    return function


class Spec(Settings):
    """A model's hyperparameters, under Hugging Face's names and with its defaults."""

    model_type: ClassVar[str]
    prefix: ClassVar[str]  # of weight names; a checkpoint of the model without its head lacks it
    positions_field: ClassVar[str]
    # Settings that change the mathematics, each with the only value that is implemented.
    fixed: ClassVar[dict[str, Any]] = {"quantization_config": None, "is_causal": True}

    vocab_size: PositiveInt
    initializer_range: NonNegativeFloat = 0.02
    tie_word_embeddings: bool
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        for key, only in cls.fixed.items():
            if values.get(key) not in (only, None, {}):
                works = "leave it out" if only is None else f"only {only!r} is"
                raise InputError(f"{key} is {values[key]!r}, which is not supported; {works}")
        return {key: value for key, value in values.items() if key not in cls.fixed}

    @abstractmethod
    def blocks(self) -> list[Block]: ...

    @property
    @abstractmethod
    def width(self) -> int:
        """Of the residual stream."""

    def check_length(self, length: int, what: str) -> None:
        if length > self.positions:
            raise InputError(
                f"{what} is {length}, beyond the model's {self.positions} positions "
                f"({self.positions_field}); use {self.positions} or fewer"
            )

    @property
    def positions(self) -> int:
        return int(getattr(self, self.positions_field))

    def hidden(self, batch: Batch) -> Shape:
        return batch.tokens, self.width

    def head(self, embedding: str) -> Block:
        return Block(
            "lm_head",
            lambda mesh: LMHead(mesh, self.width, self.vocab_size, self.initializer_range),
            reads=("hidden", "batch"),
            writes="output",
            shape=lambda batch: (batch.tokens, self.vocab_size) if batch.targets is None else (),
            cost=self.width * self.vocab_size,
            tied_to=embedding if self.tie_word_embeddings else None,
        )
