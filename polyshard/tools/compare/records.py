"""Records of a module and its passes, held in NumPy so that another process can load them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.paths import parent


@dataclass
class Layer:
    """A description of a layer that does not depend on its framework."""

    type: str  # as a report shows it
    kind: str  # the same in every framework, such as "batchnorm"
    is_stock: bool  # whether its kind says what its weights' dimensions mean
    settings: dict[str, Any]  # with PyTorch's names and meanings


@dataclass
class Weight:
    """A parameter or a saved buffer, under one of the names that it has."""

    layer: str
    owner: str  # the first of its names, which tied weights have in common
    values: Array  # in PyTorch's layout
    is_buffer: bool
    is_transposed: bool  # whether the framework holds the transpose of `values`

    def oriented(self, values: Array) -> Array:
        """Convert `values` from the framework's layout to PyTorch's, or back."""
        return values.T if self.is_transposed else values


@dataclass
class Call:
    """One call of one layer. Its tensors are keyed by position or by name."""

    path: str
    index: int  # in the order in which the calls began
    caller: int | None
    training: bool
    drops: bool  # it is a dropout layer, and was given its mask
    is_random: bool = False  # its own code draws numbers that cannot be controlled
    end: int = 0  # how many calls had begun when it returned
    error: str = ""  # what its own code raised
    values: dict[str, dict[str, Array]] = field(default_factory=dict)  # "input" and "output"
    # The gradients of the values that autograd tracks. One is None if it never arrived.
    grads: dict[str, dict[str, Array | None]] = field(default_factory=dict)


@dataclass
class Pass:
    """One forward and one backward pass."""

    training: bool = False
    calls: list[Call] = field(default_factory=list)
    grads: dict[str, Array] = field(default_factory=dict)  # by each weight's owner
    buffers: dict[str, Array] = field(default_factory=dict)  # as the pass left them

    def outward(self, call: Call) -> Iterator[Call]:
        """Yield `call`, its caller, and so on up to the model itself."""
        yield call
        if call.caller is not None:
            yield from self.outward(self.calls[call.caller])

    def children(self, call: Call) -> list[Call]:
        later = self.calls[call.index + 1 : call.end or None]
        return [child for child in later if child.caller == call.index]

    def calls_of(self, path: str) -> list[Call]:
        """Return a layer's calls or, if it has none, those of the nearest layer that holds it."""
        calls = [call for call in self.calls if call.path == path]
        return calls or self.calls_of(parent(path))


@dataclass
class Recording:
    """A module's layers and weights, with its recorded passes and their inputs."""

    layers: dict[str, Layer]
    weights: dict[str, Weight]
    has_biased_variance: bool
    setting_notes: dict[str, str]
    passes: list[Pass] = field(default_factory=list)
    inputs: list[Array] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        numbers = count()

        def encode(value: Any) -> dict[str, Any]:
            if not isinstance(value, np.ndarray):
                return {"@record": type(value).__name__, **vars(value)}
            name = f"{next(numbers)}.npy"
            np.save(folder / name, value, allow_pickle=False)
            return {"@array": name}

        (folder / "recording.json").write_text(json.dumps(self, default=encode))

    @staticmethod
    def load(folder: Path) -> Recording:
        records = {kind.__name__: kind for kind in (Layer, Weight, Call, Pass, Recording)}

        def decode(fields: dict[str, Any]) -> Any:
            if "@array" in fields:
                return np.load(folder / fields["@array"], allow_pickle=False)
            return records[fields.pop("@record")](**fields) if "@record" in fields else fields

        text = (folder / "recording.json").read_text()
        recording: Recording = json.loads(text, object_hook=decode)
        return recording
