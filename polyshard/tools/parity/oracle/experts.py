"""The load-balancing loss and the selection biases of transformers' MoE models."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from polyshard.core.backend import Tensor
from polyshard.models.freezing import is_matched
from polyshard.weights.sources.text_names import IN_MEMORY


class Routing(NamedTuple):
    """One router's decisions for one document."""

    router: str  # its path in the model
    chosen: Tensor  # [tokens, experts a token]
    counts: Tensor  # [experts]: the number of tokens that each has got
    balance_loss: Tensor  # the step's is the mean of these, over routers and documents


class Routers:
    """A recorder of the calls of a model's routers. The model must run one document at a time."""

    def __init__(self, model: Any) -> None:
        self.is_sigmoid = hasattr(model.config, "n_routed_experts")
        # PEFT keeps an idle `original_module` beside each module that trains whole.
        self.modules = {
            IN_MEMORY.ours(path) or path: module
            for path, module in model.named_modules()
            if type(module).__name__.endswith("Router") and "original_module" not in path
        }
        self._routings: list[Routing] = []
        for path, module in self.modules.items():
            module.register_forward_hook(partial(self._record, path))

    def take(self) -> list[Routing]:
        """Return the calls since the last `take`, in their order."""
        routings = self._routings
        self._routings = []
        return routings

    def move_biases(self, routings: Iterable[Routing], rate: float, freeze: Sequence[str]) -> None:
        """Raise the selection biases of experts below a step's mean load, and lower the others."""
        for path, load in loads_of(routings).items():
            for name, bias in self.modules[path].state_dict().items():
                if name.endswith("correction_bias") and not is_matched(f"{path}.{name}", freeze):
                    bias += rate * (load.mean() - load).sign()

    def _record(self, path: str, module: Any, inputs: Any, outputs: Sequence[Tensor]) -> None:
        # Families return the logits, the weights and the choices in this order or its reverse.
        is_reversed = not outputs[0].is_floating_point()
        logits, _, chosen = outputs[::-1] if is_reversed else outputs
        if type(module).__name__ == "Gemma4TextRouter":  # which returns their softmax instead
            logits = logits.double().log()
        scores = logits.double().sigmoid() if self.is_sigmoid else logits.double().softmax(1)
        probs = scores / scores.sum(1, keepdim=True)
        counts = chosen.flatten().bincount(minlength=logits.shape[1]).double()
        balance_loss = len(counts) * (counts / counts.sum()) @ probs.mean(0)
        self._routings.append(Routing(path, chosen, counts, balance_loss))


def loads_of(routings: Iterable[Routing]) -> dict[str, Tensor]:
    """Return the number of tokens that each expert has got in all, by its router's path."""
    loads: dict[str, Tensor] = {}
    for routing in routings:
        loads[routing.router] = loads.get(routing.router, 0) + routing.counts
    return loads
