"""The interface of a quantised format, and the files that one is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from polyshard.core.backend import Array
from polyshard.weights.sources.tensor_files import Header, Index


class StoredTensors(NamedTuple):
    """The tensors of a checkpoint as its files hold them."""

    headers: Mapping[str, Header]
    read: Callable[[str, Index | None], Array]  # a slice of a tensor, or with None all of it
    conv1d: Collection[str]  # the matrices that the model has as [inputs, outputs], as GPT-2 does


class Format(ABC):
    """One way to store quantised tensors, made from a `quantization_config` and the files.

    `headers` describes the checkpoint's ordinary form, which has no scales. In it, the tensors
    that `quantised` lists have the type in which an export writes them. Errors continue a sentence
    that begins with the checkpoint's name.
    """

    def __init__(self, settings: Mapping[str, Any], files: StoredTensors) -> None:
        self.settings, self.files, self.stored = settings, files, files.headers
        self.quantised = self._find_quantised()
        plain = {key: x for key, x in self.stored.items() if not self._is_encoding(key)}
        self.headers = plain | self.quantised

    @property
    def in_four_bits(self) -> dict[str, str]:
        """The tensors that bitsandbytes has quantised, as `Store.in_four_bits` describes them."""
        return {}

    @abstractmethod
    def _find_quantised(self) -> dict[str, Header]:
        """Return the ordinary header of each quantised tensor. Refuse one that is incomplete."""

    @abstractmethod
    def _is_encoding(self, key: str) -> bool:
        """Return whether a stored key is one that the ordinary form lacks, such as a scale's."""

    @abstractmethod
    def read(self, key: str, index: Index) -> Array:
        """Return a slice of a quantised tensor, in a type that is wide enough not to round it."""
