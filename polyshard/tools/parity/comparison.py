"""Running the targets, and finding where each one first diverges from the first target."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from polyshard.console import log
from polyshard.core.errors import InputError
from polyshard.core.shapes.backend import shape_mesh
from polyshard.launch import launcher
from polyshard.models.build import build_empty
from polyshard.models.interface.model import Model
from polyshard.tools.parity.recording import Recording
from polyshard.tools.parity.targets import LEAST_EPS, Target
from polyshard.tools.parity.trace import Trace
from polyshard.training.run import Run
from polyshard.weights.checkpoints.reading import Checkpoint

TIE = "router tie"
_COLUMNS = ("output", "loss", "gradient", "input gradient", "gradient norm")


@dataclass(frozen=True)
class Difference:
    """The gap between two targets in one tensor at one step, or a near tie in a router."""

    step: int
    layer: str
    what: str
    tensor: str
    # The norm of the difference over the first target's norm. For a tie, this is its widest margin.
    relative: float

    def __str__(self) -> str:
        if self.what == TIE:
            return (
                f"{self.layer}: a near tie in its router, with scores {self.relative:.1e} apart, "
                f"sends {self.tensor} to other experts at step {self.step}. Rounding can do that, "
                "and the later differences may all follow from it; compare again with another seed"
            )
        of = f" of {self.tensor}" if self.what == "gradient" else ""
        where = f"{self.layer}: its {self.what}{of}" if self.layer else f"the {self.what}"
        return f"{where} differs by {self.relative:.1e} at step {self.step}"


@dataclass(frozen=True)
class Comparison:
    """The result of `polyshard parity`: each target's differences from the reference target."""

    reference: str
    tolerance: float
    differences: dict[str, list[Difference]]  # by target, in the order of computation

    @property
    def firsts(self) -> dict[str, Difference]:
        """Each diverging target's first difference above the tolerance, or a tie before that."""
        return {
            name: next(d for d in each if d.relative > self.tolerance or d.what == TIE)
            for name, each in self.differences.items()
            if any(d.relative > self.tolerance for d in each)
        }

    def verdict(self) -> str:
        lines = [f"{name} first diverges at {first}" for name, first in self.firsts.items()]
        return "\n".join(lines) or f"all targets equal {self.reference} within {self.tolerance:g}"

    def tables(self) -> Iterator[Table]:
        """Yield a table for each target, with every layer's largest differences."""
        for name, differences in self.differences.items():
            worst: dict[str, dict[str, float]] = {}
            for d in (d for d in differences if d.what != TIE):
                row = worst.setdefault(d.layer, {})
                row[d.what] = max(row.get(d.what, 0), d.relative)
            table = Table(
                "layer", *_COLUMNS, title=f"{name} against {self.reference}", box=box.SIMPLE_HEAD
            )
            for layer in sorted(worst, key=lambda layer: not layer):
                row = worst[layer]
                cells = (f"{row[what]:.1e}" if what in row else "" for what in _COLUMNS)
                style = "red" if max(row.values()) > self.tolerance else None
                table.add_row(layer or "(model)", *cells, style=style)
            yield table

    def as_json(self) -> dict[str, Any]:
        def plain(d: Difference) -> dict[str, Any]:
            return asdict(d) | {"relative": d.relative if math.isfinite(d.relative) else None}

        firsts = {name: plain(first) for name, first in self.firsts.items()}
        targets = {
            name: {"first": firsts.get(name), "differences": list(map(plain, differences))}
            for name, differences in self.differences.items()
        }
        return {
            "equal": not firsts,
            "reference": self.reference,
            "tolerance": self.tolerance,
            "targets": targets,
        }


def compare(
    path: Path | None, overrides: Sequence[str], names: Sequence[str], steps: int, tolerance: float
) -> Comparison:
    """Run a config for some steps on each named target, and compare them with the first."""
    if len(set(names)) < max(2, len(names)):
        raise InputError("parity needs two or more different targets, as in --on torch --on paddle")
    if not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance is {tolerance}; use one such as 1e-4")
    targets = [Target.parse(name, path, overrides) for name in names]
    if steps < 1:
        raise InputError(f"steps is {steps}; use 1 or more")
    run = Run.read(targets[0].config)
    # All targets start from one checkpoint, even if its run goes on saving.
    store = run.origin_store
    start = {"from": str(store.source)} if isinstance(store, Checkpoint) else {}
    model = build_empty(run.spec, shape_mesh(), frozen=run.frozen)
    if run.config.train.steps < steps:
        steps = run.config.train.steps
        log(f"the run has only {steps} step(s)")
    with_dropout = targets[0].config.train.dropout == "portable"
    with_dropout &= not any(target.is_transformers for target in targets)
    if not with_dropout and run.objective.uses_dropout:
        log("dropout is off, since these targets would not draw the same masks")
    log(f"train.eps is at least {LEAST_EPS:g} here, or Adam would magnify rounding")
    with tempfile.TemporaryDirectory(prefix="polyshard-") as root:
        folders = [Path(tempfile.mkdtemp(dir=root)) for _ in targets]
        for target, folder in zip(targets, folders, strict=True):
            log(f"running {steps} step(s) on {target.name}")
            recording = Recording(
                config=target.config.model_copy(update={"model": target.config.model | start}),
                folder=str(folder),
                steps=steps,
                with_dropout=with_dropout,
                by_transformers=target.is_transformers,
            )
            ranks = target.config.parallel.layout.size
            launcher.run_on_ranks(Recording.run, recording, ranks=ranks, python=target.python)
        differences = {
            name: [
                d for i in range(steps) for d in _step(model, folders[0], folder, i + 1, tolerance)
            ]
            for name, folder in zip(names[1:], folders[1:], strict=True)
        }
    return Comparison(names[0], tolerance, differences)


def _step(
    model: Model, first: Path, second: Path, step: int, tolerance: float
) -> Iterator[Difference]:
    """Yield a step's differences, forward and then backward, so that causes precede effects."""
    ours, theirs = Trace(first, step), Trace(second, step)

    def differ(layer: str, what: str, names: Sequence[str]) -> Iterator[Difference]:
        keys = [(what, name) for name in dict.fromkeys(names)]
        # transformers shows only some outputs, and a frozen weight has a gradient on neither side.
        enough = any if what == "gradient" else all
        keys = [key for key in keys if enough(key in trace.places for trace in (ours, theirs))]
        sizes, gaps = [], {}
        for key in keys:
            a, b = (t.read(*key) if key in t.places else np.zeros(1) for t in (ours, theirs))
            sizes.append(float(np.linalg.norm(a.astype(np.float64))))
            gaps[key[1]] = float(np.linalg.norm(np.subtract(a, b, dtype=np.float64)))
        for (name, gap), size in zip(gaps.items(), sizes, strict=True):
            # A tensor that should be zero, such as a key bias's gradient, holds only rounding.
            scale = max(size, 0.01 * max(sizes), 1e-30)
            yield Difference(step, layer, what, name, gap / scale if gap / scale >= 0 else math.inf)

    for block in model.blocks:
        if block.experts:
            yield from _near_ties(ours, theirs, step, block.path, tolerance)
        yield from differ(block.path, "output", [block.path])
    yield from differ("", "loss", [""])
    for i, block in reversed(list(enumerate(model.blocks))):
        # A tied weight's gradient is whole only at its first block.
        is_first = all(earlier.name != block.name for earlier in model.blocks[:i])
        own = [block.name_of(leaf) for leaf in block.unshared]
        held = (p for p in model.declared([block]) if is_first or p.name in own)
        yield from differ(block.path, "gradient", [x for p in held for x in p.logical_names][::-1])
        yield from differ(block.path, "input gradient", [block.path])
    yield from differ("", "gradient norm", [""])


def _near_ties(
    ours: Trace, theirs: Trace, step: int, layer: str, tolerance: float
) -> Iterator[Difference]:
    """Yield a tie if tokens went to other experts, and each had a margin within the tolerance."""
    traces = [trace for trace in (ours, theirs) if ("choices", layer) in trace.places]
    if len(traces) < 2:  # the step had no targets
        return
    first, second = (np.sort(trace.read("choices", layer), 1) for trace in traces)
    is_flipped = (first != second).any(1)
    # transformers does not tell its margins.
    margins = [
        trace.read("margins", layer) for trace in traces if ("margins", layer) in trace.places
    ]
    if not is_flipped.any() or not margins:
        return
    widest = margins[0][is_flipped].max()
    if widest <= tolerance:
        yield Difference(step, layer, TIE, f"{is_flipped.sum()} token(s)", float(widest))
