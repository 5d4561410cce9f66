"""What an optimizer supplies. It sees one rank's share, and names the state that it keeps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from polyshard.core.backend import Tensor
from polyshard.core.parallel.parameter import Parameter


class Update(NamedTuple):
    number: int  # of this update, from 1
    lr: float
    grad_scale: float  # multiplies every gradient first, to clip it and undo the loss scale


class Slot(NamedTuple):
    """One parameter's fp32 tensors, all of one shape. Under ZeRO they hold this replica's rows."""

    parameter: Parameter  # whose pieces and groups say which values those are, and who has the rest
    weight: Tensor
    grad: Tensor
    state: Mapping[str, Tensor]


class Optimizer(ABC):
    name: ClassVar[str]  # as `train.optimizer` has it

    @classmethod
    def from_config(cls, train: Any) -> "Optimizer":
        """`train` has the keys of the [train] section as attributes."""
        return cls()

    def needs_whole(self, parameter: Parameter) -> bool:
        """Whether its update gathers the parameter from the ranks that share it."""
        return False

    @abstractmethod
    def state_names(self, parameter: Parameter) -> Sequence[str]:
        """Each is a tensor like the parameter that starts at zero, and a kind in checkpoints."""

    @abstractmethod
    def update(self, slots: Sequence[Slot], update: Update) -> None:
        """Change the weights and the state in place. May overwrite the gradients."""
