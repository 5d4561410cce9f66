"""What a target's ranks saw, on disk: a file for each rank and step, of blocks of named tensors."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from polyshard.core.backend import Array
from polyshard.weights.sources.tensor_files import open_safetensors


class TraceWriter:
    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank = folder, rank
        self.blocks: dict[str, Array] = {}

    def add_rows(self, what: str, name: str, sample: int, rows: Array) -> None:
        """After any that the sample already has there."""
        key = json.dumps([what, name, sample])
        self.blocks[key] = np.concatenate([self.blocks.get(key, rows[:0]), rows])

    def add_block(self, what: str, name: str, start: Sequence[int], values: Array) -> None:
        self.blocks[json.dumps([what, name, list(start)])] = values

    def end_step(self, step: int, loss: float, norm: float | None) -> None:
        if self.rank == 0:
            for what, value in (("loss", loss), ("gradient norm", norm)):
                self.add_block(what, "", [0], np.array([np.nan if value is None else value]))
        blocks, self.blocks = self.blocks, {}
        save_file(blocks, self.folder / f"{step}-{self.rank}.safetensors")


class Trace:
    """What all ranks of one target saw in one step."""

    def __init__(self, folder: Path, step: int) -> None:
        self.places: dict[tuple[str, str], list[tuple[int | list[int], Path, str]]] = {}
        for path in folder.glob(f"{step}-*.safetensors"):
            with open_safetensors(path) as file:
                for key in file.keys():  # noqa: SIM118
                    what, name, place = json.loads(key)
                    self.places.setdefault((what, name), []).append((place, path, key))

    def read(self, what: str, name: str) -> Array:
        blocks = []
        for place, path, key in sorted(self.places[what, name]):
            with open_safetensors(path) as file:
                blocks.append((place, file.get_tensor(key)))
        if isinstance(blocks[0][0], int):
            return np.concatenate([rows for _, rows in blocks])
        stops = [np.add(start, values.shape) for start, values in blocks]
        whole = np.zeros(np.max(stops, 0))
        for (start, values), stop in zip(blocks, stops, strict=True):
            whole[tuple(map(slice, np.array(start), stop))] = values
        return whole
