"""The oracle's optimizers: PyTorch's AdamW, and Muon written out in fp64."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch

from polyshard.core.backend import Tensor
from polyshard.tools.parity.oracle.weights import Weight
from polyshard.training.config import TrainConfig

_MOMENTUM = 0.95


class Optimizers:
    """AdamW for every weight, or Muon for the layers' matrices and AdamW for the rest."""

    def __init__(self, weights: Sequence[Weight], config: TrainConfig) -> None:
        self.weight_decay = config.weight_decay
        self.momenta: list[tuple[Weight, Tensor]] = []  # of Muon's weights
        matrices: list[Tensor] = []
        vectors: list[Tensor] = []
        for weight in weights:
            if config.optimizer == "muon" and is_layer_matrix(weight.name, weight.parameter):
                self.momenta.append((weight, torch.zeros_like(weight.parameter)))
            elif is_matrix(weight.name, weight.parameter):
                matrices.append(weight.parameter)
            else:
                vectors.append(weight.parameter)
        groups = [
            {"params": matrices, "weight_decay": config.weight_decay},
            {"params": vectors, "weight_decay": 0},
        ]
        self.adamw = torch.optim.AdamW(groups, betas=tuple(config.betas), eps=config.eps)

    def step(self, lr: float) -> None:
        """Update every weight that has a gradient."""
        for group in self.adamw.param_groups:
            group["lr"] = lr
        self.adamw.step()
        for weight, momentum in self.momenta:
            if weight.parameter.grad is not None:
                self._muon(weight, momentum, lr)

    def _muon(self, weight: Weight, momentum: Tensor, lr: float) -> None:
        """Step as `torch.optim.Muon` does with "match_rms_adamw", but in fp64 and not in bf16."""
        values, grad = weight.parameter.detach(), weight.parameter.grad
        momentum.lerp_(grad, 1 - _MOMENTUM)
        nesterov = grad.lerp(momentum, _MOMENTUM)
        values.mul_(1 - lr * self.weight_decay)
        for matrix, x in zip(_matrices(weight, values), _matrices(weight, nesterov), strict=True):
            matrix.sub_(_orthogonalise(x), alpha=lr * 0.2 * max(x.shape) ** 0.5)


def is_matrix(name: str, parameter: Tensor) -> bool:
    """Whether a parameter is a matrix or a stack of them. A stack of experts' biases is neither."""
    return parameter.ndim >= 2 and not name.endswith(".bias")


def is_layer_matrix(name: str, parameter: Tensor) -> bool:
    """Whether a parameter is a matrix, or a stack of them, in one of the numbered layers."""
    is_in_layer = re.search(r"\.\d+\.", name) is not None
    is_table = "relative_attention_bias" in name  # T5 keeps this embedding in its first layer
    is_filter = ".conv1d." in name  # of a recurrent layer, with a few taps for each channel
    return is_in_layer and is_matrix(name, parameter) and not (is_table or is_filter)


def _matrices(weight: Weight, x: Tensor) -> list[Tensor]:
    """Split a tensor of the weight's shape into views of the matrices that Muon takes singly."""
    x = weight.view(x)
    if x.ndim == 2:
        return [x]
    is_fused = "gate_up_proj" in weight.name and ".lora_A." not in weight.name
    is_fused = is_fused and not weight.is_interleaved  # or else the two are one logical matrix
    return [part for expert in x for part in expert.chunk(2 if is_fused else 1)]


def _orthogonalise(x: Tensor) -> Tensor:
    """Bring a matrix's singular values near 1, by five Newton-Schulz iterations."""
    is_tall = x.shape[0] > x.shape[1]
    x = (x.T if is_tall else x).double()
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.T if is_tall else x
