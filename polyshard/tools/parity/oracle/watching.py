"""Collecting the outputs and the input gradients of some of a transformers model's modules."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch

from polyshard.core.backend import Array, Tensor
from polyshard.weights.sources.text_names import IN_MEMORY


def _with_own_input(module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Give a module a view of its input, whose gradient leaves out the input's other readers."""
    return (inputs[0].view_as(inputs[0]), *inputs[1:]) if inputs else inputs


class Watcher:
    """A recorder of the modules at `paths`. The model must run one document at a time."""

    def __init__(self, model: Any, paths: Collection[str]) -> None:
        # By "output" or "input gradient" and the module's path, and then by the document's number.
        self._seen: dict[tuple[str, str], dict[int, Array]] = {}
        for path, module in model.named_modules():
            if (ours := IN_MEMORY.ours(path) or path) in paths:
                module.register_forward_pre_hook(_with_own_input)
                module.register_forward_hook(partial(self._watch, ours))

    def take(self) -> dict[tuple[str, str], Array]:
        """Return the rows of all documents since the last `take`, by their kind and module.

        The rows are in the documents' order, which a backward pass through several reverses.
        """
        taken = {
            key: np.concatenate([rows[document] for document in sorted(rows)])
            for key, rows in self._seen.items()
        }
        self._seen = {}
        return taken

    def _watch(self, path: str, module: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        if not torch.is_grad_enabled():  # only training passes are compared
            return
        document = len(self._seen.get(("output", path), ()))
        self._keep("output", path, document, output[0] if isinstance(output, tuple) else output)
        if inputs and inputs[0].requires_grad:
            inputs[0].register_hook(partial(self._keep, "input gradient", path, document))

    def _keep(self, what: str, path: str, document: int, x: Tensor) -> None:
        self._seen.setdefault((what, path), {})[document] = x.detach()[0].numpy().copy()
