"""gpt-oss as unsloth saves it, with a linear layer for each expert so that it can be quantised."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.weights.sources.formats.bitsandbytes import BitsAndBytes, format_of_stack
from polyshard.weights.sources.formats.format import StoredTensors
from polyshard.weights.sources.tensor_files import Header, Index

_EXPERT = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)s\.\d+\.(weight|bias)")
_ROUTER = re.compile(r"(?<=\.router)\.linear(?=\.(weight|bias)$)")


class BitsAndBytesWithUnsloth(BitsAndBytes):
    """Any checkpoint of bitsandbytes. Such a gpt-oss gets the tensors that transformers has.

    Those are stacks of [experts, inputs, outputs] and of biases, and a router that wraps nothing.
    """

    def __init__(self, settings: Mapping[str, Any], files: StoredTensors) -> None:
        super().__init__(settings, files)
        self._routers = {_ROUTER.sub("", key): key for key in self.headers if _ROUTER.search(key)}
        self._stacks: dict[str, list[str]] = {}  # the keys of each stack's experts
        for match in filter(None, map(_EXPERT.fullmatch, self.headers)):
            stem, kind = match.groups()
            keys = self._stacks.setdefault(stem if kind == "weight" else f"{stem}_bias", [])
            keys.append(f"{stem}s.{len(keys)}.{kind}")
        usual = {name: self.headers.pop(key) for name, key in self._routers.items()}
        for name, keys in self._stacks.items():
            first, *others = (self.headers.pop(key, None) for key in keys)
            if not first or any(other != first for other in others):
                raise InputError(f"lacks an expert of {name}, or has one in another shape or type")
            usual[name] = Header((len(keys), *first.shape[::-1]), first.dtype)
        self.headers |= usual
        self.quantised |= usual

    @property
    def in_four_bits(self) -> dict[str, str]:
        found = super().in_four_bits
        stacks = {name: format_of_stack(found, keys) for name, keys in self._stacks.items()}
        return found | {name: kind for name, kind in stacks.items() if kind}

    def read(self, key: str, index: Index) -> Array:
        if key not in self._stacks:
            return self._read_one(self._routers.get(key, key), index)
        return np.stack([self._read_one(x, index[:0:-1]).T for x in self._stacks[key][index[0]]])

    def _read_one(self, key: str, index: Index) -> Array:
        return super().read(key, index) if key in self.quantised else self.files.read(key, index)
