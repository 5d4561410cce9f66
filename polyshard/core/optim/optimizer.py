"""The base class of optimizers, which see one rank's share and name the state that they keep."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from polyshard.core.backend import Tensor
from polyshard.core.configurable import Configurable
from polyshard.core.parallel.parameter import Parameter


class Update(NamedTuple):
    """The scalars of one step of an optimizer."""

    number: int  # of this update, from 1
    lr: float
    grad_scale: float  # multiplies every gradient first, to clip it and undo the loss scale


class Slot(NamedTuple):
    """One parameter's fp32 tensors, all of one shape. Under ZeRO they hold this replica's rows."""

    parameter: Parameter  # whose pieces and groups say which values those are, and who has the rest
    weight: Tensor
    grad: Tensor
    state: Mapping[str, Tensor]


class Optimizer(Configurable, ABC):
    """A rule for updating weights. Its annotated attributes with defaults are keys of [train]."""

    def needs_whole(self, parameter: Parameter) -> bool:
        """Whether its update gathers the parameter from the ranks that share it."""
        return False

    @abstractmethod
    def state_names(self, parameter: Parameter) -> Sequence[str]:
        """Name the tensors to keep for a parameter. Each starts at zero, and is checkpointed."""

    @abstractmethod
    def update(self, slots: Sequence[Slot], update: Update) -> None:
        """Change the weights and the state in place. It may overwrite the gradients."""
