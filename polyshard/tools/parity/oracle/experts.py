"""What the traced steps of transformers' model need if it is a mixture of experts."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.utils import parametrize

from polyshard.core.backend import Array, Tensor
from polyshard.lora.adapter import FACTORS

# PEFT lays these targets' factors out in its own way, or takes them for an expert's matrices.
BEYOND_PEFT = re.compile(r"\.(gate|router|(gate|up|gate_up|down)_proj)$")


class Routers:
    """Follows the routers, which are called with one document at a time."""

    def __init__(self, model: Any, layers: Sequence[str]) -> None:
        self.is_sigmoid = model.config.model_type == "deepseek_v3"
        self.modules = {
            path: module
            for path in layers
            for module in model.get_submodule(path).modules()
            if type(module).__name__.endswith("Router")
        }
        self.choices: list[tuple[str, Array]] = []
        self._losses: list[Tensor] = []
        self._loads: dict[str, Tensor] = {}
        for path, module in self.modules.items():
            module.register_forward_hook(partial(self._note, path))

    def _note(self, path: str, module: Any, inputs: Any, outputs: Sequence[Tensor]) -> None:
        """Families return the logits, the weights and the choices in different orders."""
        is_reversed = not outputs[0].is_floating_point()
        logits, _, chosen = outputs[::-1] if is_reversed else outputs
        scores = logits.double().sigmoid() if self.is_sigmoid else logits.double().softmax(1)
        probs = scores / scores.sum(1, keepdim=True)
        counts = chosen.flatten().bincount(minlength=logits.shape[1]).double()
        self._losses.append(len(counts) * (counts / counts.sum()) @ probs.mean(0))
        self._loads[path] = counts + self._loads.get(path, 0)
        self.choices.append((path, chosen.numpy()))

    def take_loss(self, documents: int) -> Tensor:
        """What the documents since the last call add to a step of that many."""
        losses, self._losses = self._losses, []
        return sum(loss / (documents * len(self.modules)) for loss in losses)

    def end_step(self, bias_rate: float) -> None:
        loads, self._loads = self._loads, {}
        for path, load in loads.items():
            for name, bias in self.modules[path].state_dict().items():
                if name.endswith("correction_bias"):
                    bias += bias_rate * (load.mean() - load).sign()


def adapt(model: Any, target: str, scale: float, factors: Mapping[str, Array]) -> dict[str, Tensor]:
    """Add scale * B @ A to a matrix or a stack of them. Returns the factors by their names."""
    names = [target + end for end in FACTORS]
    update = _LowRank(scale, *(factors[name] for name in names))
    parent, _, leaf = target.rpartition(".")
    owner, leaf = (parent, leaf) if parent.endswith(".experts") else (target, "weight")
    parametrize.register_parametrization(model.get_submodule(owner), leaf, update)
    return dict(zip(names, update.factors, strict=True))


class _LowRank(torch.nn.Module):
    def __init__(self, scale: float, *factors: Array) -> None:
        super().__init__()
        self.scale = scale
        self.factors = torch.nn.ParameterList(torch.tensor(x).float() for x in factors)

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.scale * self.factors[1] @ self.factors[0]


def matrices_of(name: str, x: Tensor) -> list[Tensor]:
    """Views of those that Muon takes one by one."""
    if x.ndim == 2:
        return [x]
    is_fused = "gate_up_proj" in name and not name.endswith(FACTORS[0])
    return [part for expert in x for part in expert.chunk(1 + is_fused)]
