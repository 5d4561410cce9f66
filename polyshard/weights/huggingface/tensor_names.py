"""Translating between a model's tensors and those in Hugging Face's files, by `Spec.in_files`.

Most files store one matrix for each expert and projection. A model stacks a layer's experts as
[experts, rows, columns], with the rows of fused projections one after another.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from polyshard.core.backend import Array, Shape
from polyshard.core.errors import InputError
from polyshard.models import Spec
from polyshard.weights.sources.tensor_files import Header, Index

# From the end of a model's name to the end of the stored key. For a stack it gives one key for each
# fused projection, with "{}" for the expert's number.
SuffixMap: TypeAlias = Mapping[str, str | tuple[str, ...]]
# From a stored key to the slice of the model's tensor that it holds, and its shape in the file.
Parts: TypeAlias = dict[str, tuple[Index, Shape]]

_EXPERT = re.compile(r"(?<=\.experts\.)\d{1,5}(?=\.)")


def stored_parts(spec: Spec, name: str, shape: Shape) -> Parts:
    """Return the keys, slices and shapes under which published files store the tensor `name`."""
    end = next((end for end in spec.in_files if name.endswith(f".{end}")), "")
    start = name.removesuffix(end)
    stored = spec.in_files.get(end, "")
    if isinstance(stored, str):
        return _stored_whole(start + stored, shape)
    return _by_expert([[start + x.format(e) for x in stored] for e in range(shape[0])], shape)


def names_read(spec: type[Spec] | Spec) -> SuffixMap:
    """Return the table by which files are read, which has older and second names too."""
    return spec.spelling.older_names | spec.spelling.copies | spec.in_files


def copy_name(spec: type[Spec] | Spec, name: str) -> str | None:
    """Return the second name under which files may hold a tensor, if it has one."""
    for end, other in spec.spelling.copies.items():
        if name.endswith(f".{end}"):
            return name.removesuffix(end) + other
    return None


def _stored_whole(key: str, shape: Shape) -> Parts:
    return {key: (tuple(slice(0, size) for size in shape), shape)}


def _by_expert(grid: Sequence[Sequence[str]], shape: Shape) -> Parts:
    """Return each key's slice of a stack of experts. The keys are `grid[expert][projection]`."""
    rows, columns = shape[1] // len(grid[0]), shape[2]
    return {
        key: (
            (slice(e, e + 1), slice(i * rows, (i + 1) * rows), slice(0, columns)),
            (rows, columns),
        )
        for e, keys in enumerate(grid)
        for i, key in enumerate(keys)
    }


class StoredNames:
    """The tensors in some files under a model's names, with each layer's experts as one stack.

    It refuses files in which an expert lacks a matrix. `source` names the files in errors.
    """

    def __init__(self, source: object, table: SuffixMap, stored: Mapping[str, Header]) -> None:
        self.keys: dict[str, str] = {}  # the file's key of each tensor that is stored whole
        self.grids: dict[str, list[list[str]]] = {}  # each stack's keys, as [expert][projection]
        stacks: dict[str, tuple[tuple[str, ...], int]] = {}  # key patterns, and last expert
        parse = functools.cache(functools.partial(_model_name, table))
        for key in stored:
            number = _EXPERT.search(key)
            name, parts = parse(_EXPERT.sub("{}", key, 1))
            if name in self.keys or (name in stacks and not parts):
                raise InputError(f"{source} holds {name} twice, once as {key}; save it again")
            if parts and number:
                stacks[name] = max(stacks.get(name, (parts, 0)), (parts, int(number[0])))
            else:
                self.keys[key if number else name] = key
        self.headers = {name: stored[key] for name, key in self.keys.items()}
        for name, (parts, last) in stacks.items():
            self.grids[name] = grid = [[part.format(e) for part in parts] for e in range(last + 1)]
            first = stored.get(grid[0][0])
            for key in (key for keys in grid for key in keys):
                if first is None or stored.get(key) != first or len(first.shape) != 2:
                    raise InputError(
                        f"{source} lacks {key}, or has it in another shape or type than the other "
                        "experts' matrices; download or copy it again"
                    )
            assert first is not None
            rows, columns = first.shape
            self.headers[name] = Header((len(grid), rows * len(parts), columns), first.dtype)

    def parts(self, name: str, shape: Shape) -> Parts:
        """Return the keys and slices under which a tensor of `shape` would replace the stored one.

        The shape may differ from the stored one, as when a vocabulary has grown.
        """
        if name in self.grids:
            return _by_expert(self.grids[name], shape)
        return _stored_whole(self.keys[name], shape) if name in self.keys else {}

    def read(self, name: str, index: Index, read_stored: Callable[[str, Index], Array]) -> Array:
        """Read the slice `index` of a model's tensor, joining the matrices of a stack."""
        if name in self.keys:
            return read_stored(self.keys[name], index)
        experts, rows, columns = index
        grid = self.grids[name]
        height = self.headers[name].shape[1] // len(grid[0])
        spans = [
            (i, slice(max(rows.start - i * height, 0), min(rows.stop - i * height, height)))
            for i in range(rows.start // height, -(-rows.stop // height))
        ]
        blocks = [read_stored(keys[i], (at, columns)) for keys in grid[experts] for i, at in spans]
        joined = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
        return joined.reshape([part.stop - part.start for part in index])


def _model_name(table: SuffixMap, key: str) -> tuple[str, tuple[str, ...]]:
    """Return the model's name for `key`, and if that is a stack, the keys of an expert's matrices.

    An expert's number is "{}" in all those keys.
    """
    for end, stored in table.items():
        if f"{key}.weight".endswith(f".{end}"):  # already stacked, without ".weight"
            return f"{key}.weight", ()
        parts = (stored,) if isinstance(stored, str) else stored
        for part in parts:
            if key.endswith(f".{part}"):
                start = key.removesuffix(part)
                if isinstance(stored, str):
                    return start + end, ()
                return start + end, tuple(start + x for x in stored)
    return key, ()
