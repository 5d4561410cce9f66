"""Translating between the names of a text model's tensors alone and inside a multimodal model."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from polyshard.core.backend import Array
from polyshard.models import SPECS, find_plugins
from polyshard.weights.sources.tensor_files import Header, Index
from polyshard.weights.sources.wrappers import TEXT_TYPES, text_config, wrapper_of

T = TypeVar("T")

_BODY = "model."
_HEADS = "lm_head", "score"
_STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")


@dataclass(frozen=True)
class TextNames:
    """The start of the names of a text model's body, and what precedes those of its head."""

    body: str = _BODY
    before_head: str = ""
    is_alone: bool = False  # whether every name is the text model's

    @classmethod
    def among(cls, names: Collection[str], config: Mapping[str, Any]) -> TextNames:
        """Find the text model among the names in the files of a model or of its adapter.

        transformers may save a plain text model with the names that it had in its wrapper. A family
        may also be published with another name for its body, which a new model's files then get.
        """
        is_wrapped = wrapper_of(config) is not None
        if is_wrapped or config.get("model_type") in TEXT_TYPES:
            for body in (IN_MEMORY.body, "language_model.model.", "language_model."):
                if any(name.startswith(body) for name in names):
                    holds_head = body == "language_model.model."
                    is_apart = any(name.startswith("lm_head.") for name in names)
                    return cls(body, "language_model." if holds_head and not is_apart else "")
        spec = (SPECS | find_plugins().models).get(str(config.get("model_type")))
        if spec and spec.spelling.published_body and not any(x.startswith(_BODY) for x in names):
            return cls(spec.spelling.published_body, is_alone=True)
        return cls(is_alone=not is_wrapped)

    def ours(self, name: str) -> str | None:
        """Return the plain model's name for a tensor or a module, or None if it has none."""
        if name.startswith(self.body):
            return _BODY + name.removeprefix(self.body)
        if self.is_alone:
            return name
        name = name.removeprefix(self.before_head)
        return name if name.partition(".")[0] in _HEADS else None

    def our_ending(self, ending: str) -> str:
        """Translate the end of a path, by which PEFT's config names a module."""
        starts = (self.body.split(".", i)[-1] for i in range(self.body.count(".")))
        for start in starts:
            if ending.startswith(start):
                return _BODY + ending.removeprefix(start)
        return self.ours(ending) or ending

    def theirs(self, name: str) -> str:
        """Return the stored name for one of the plain model's tensors or modules."""
        if name.startswith(_BODY):
            return self.body + name.removeprefix(_BODY)
        return self.before_head + name if name.startswith("lm_head") else name

    def keyed(self, table: Mapping[str, T]) -> dict[str, T]:
        """Return a table whose keys are the plain model's names, with the wrapper's instead."""
        return {self.theirs(name): value for name, value in table.items()}


ALONE = TextNames(is_alone=True)
IN_MEMORY = TextNames("model.language_model.")  # in every one of transformers' wrappers


class TextTensors:
    """The text model's tensors among the `stored` ones of a folder, as a plain model has them."""

    def __init__(self, config: Mapping[str, Any], stored: Mapping[str, Header]) -> None:
        self.names = TextNames.among(stored, config)
        self.keys = {name: key for key in stored if (name := self.names.ours(key))}
        self.headers = {name: stored[key] for name, key in self.keys.items()}
        self.transposed = _transposed_stacks(config, self.headers)
        for name in self.transposed:
            (count, rows, columns), dtype = self.headers[name]
            self.headers[name] = Header((count, columns, rows), dtype)

    def read(self, name: str, index: Index, read_stored: Callable[[str, Index], Array]) -> Array:
        if name not in self.transposed:
            return read_stored(self.keys[name], index)
        experts, rows, columns = index
        return self.as_stored(name, read_stored(self.keys[name], (experts, columns, rows)))

    def as_stored(self, name: str, values: Array) -> Array:
        """Return a tensor in the order of dimensions that the files have, or the reverse."""
        return values.swapaxes(1, 2).copy() if name in self.transposed else values


def _transposed_stacks(config: Mapping[str, Any], headers: Mapping[str, Header]) -> set[str]:
    """Return the stacks of experts, if they are [experts, inputs, outputs] as Qwen3-VL publishes.

    One of a layer's two stacks may be square, but never both.
    """
    if config.get("model_type") != "qwen3_vl_moe":
        return set()
    width = text_config(config).get("hidden_size", 2048)
    stacks = {k: x.shape for k, x in headers.items() if _STACK.fullmatch(k) and len(x.shape) == 3}
    fit = (shape[1 if name.endswith("down_proj") else 2] == width for name, shape in stacks.items())
    return set() if all(fit) else set(stacks)
