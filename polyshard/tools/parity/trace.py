"""A target's recorded tensors on disk, in a file for each rank and step.

A tensor is known by its kind, such as "output" or "gradient", and its name. It is stored in parts:
an activation as the rows of each sample, and a weight's gradient as the block of each rank.
The completions that a step has sampled are in files of their own.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from polyshard.core.backend import Array
from polyshard.core.pipeline.placement import Written
from polyshard.tools.parity import completions
from polyshard.tools.parity.completions import Completion
from polyshard.weights.sources.tensor_files import open_safetensors


def label_of(written: Written) -> str:
    """Return a tensor's name in a trace: its block's path, or `path[name]` if that writes more."""
    block = written.block
    return block.path if len(block.outputs) == 1 else f"{block.path}[{written.name}]"


class TraceWriter:
    """One rank's writer, which collects a step's tensors and then saves them together."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder = folder
        self.rank = rank
        self.blocks: dict[str, Array] = {}
        self.completions: list[Completion] = []

    def add_rows(self, what: str, name: str, sample: int, rows: Array) -> None:
        """Append rows to those of the sample whose place in the step's batch is `sample`."""
        key = json.dumps([what, name, sample])
        self.blocks[key] = np.concatenate([self.blocks.get(key, rows[:0]), rows])

    def add_block(self, what: str, name: str, start: Sequence[int], values: Array) -> None:
        """Add the block of a tensor whose first value is at the index `start`."""
        self.blocks[json.dumps([what, name, list(start)])] = values

    def end_step(self, step: int, loss: float, norm: float | None) -> None:
        """Save the step's file. A gradient norm of None, as after an overflow, is saved as NaN."""
        if self.rank == 0:
            for what, value in (("loss", loss), ("gradient norm", norm)):
                self.add_block(what, "", [0], np.array([np.nan if value is None else value]))
        save_file(self.blocks, self.folder / f"{step}-{self.rank}.safetensors")
        completions.write(self.folder, step, self.rank, self.completions)
        self.blocks, self.completions = {}, []


class Trace:
    """The tensors that all ranks of one target recorded in one step."""

    def __init__(self, folder: Path, step: int) -> None:
        self.completions = completions.read(folder, step)
        # Each tensor's parts: a sample's place or a block's start, the file, and the key in it.
        self.places: dict[tuple[str, str], list[tuple[int | list[int], Path, str]]] = {}
        for path in folder.glob(f"{step}-*.safetensors"):
            with open_safetensors(path) as file:
                for key in file.keys():  # noqa: SIM118
                    what, name, place = json.loads(key)
                    self.places.setdefault((what, name), []).append((place, path, key))

    def has(self, what: str, name: str) -> bool:
        return (what, name) in self.places

    def read(self, what: str, name: str) -> Array:
        """Join a tensor's parts into the whole tensor."""
        blocks = []
        for place, path, key in sorted(self.places[what, name]):
            with open_safetensors(path) as file:
                blocks.append((place, file.get_tensor(key)))
        if isinstance(blocks[0][0], int):  # a sample's place
            return np.concatenate([rows for _, rows in blocks])
        stops = [np.add(start, values.shape) for start, values in blocks]
        whole = np.zeros(np.max(stops, 0))
        for (start, values), stop in zip(blocks, stops, strict=True):
            whole[tuple(map(slice, np.array(start), stop))] = values
        return whole
