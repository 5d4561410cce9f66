"""What a run reports: metrics.jsonl and the resolved config on disk, progress on the console."""

from __future__ import annotations

import json
import os
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from rich import progress

from polyshard.core.errors import InputError
from polyshard.core.mesh import Mesh
from polyshard.training import summary
from polyshard.training.console import show_logs, stderr, stdout
from polyshard.training.run import Run
from polyshard.weights.hub import expand

_LOG_SECONDS = 5  # between lines, where there is no terminal for a bar


@dataclass(frozen=True)
class Metrics:
    step: int
    loss: float  # before the update
    grad_norm: float  # before clipping
    lr: float
    tokens_per_s: float
    targets: int  # the tokens that the loss is a mean over

    def __str__(self) -> str:
        return f"loss {self.loss:.4f}  norm {self.grad_norm:.3g}  {self.tokens_per_s:,.0f} tokens/s"


def check_out(out: Path) -> None:
    metrics = out / "metrics.jsonl"
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"out is {out}, but {nearest} is not a writable folder; choose another")
    if metrics.exists() and metrics.stat().st_size:
        raise InputError(f"{out} holds a run already; choose another folder, as with out={out}-2")


class Recorder(ExitStack):
    """Rank 0 records. On the others this does nothing."""

    def __init__(self, run: Run, mesh: Mesh) -> None:
        super().__init__()
        self.active = mesh.rank == 0
        if not self.active:
            return
        self.out, self.steps = expand(run.config.out), run.config.train.steps
        self.out.mkdir(parents=True, exist_ok=True)
        resolved = run.config.model_dump()
        resolved["model"] |= {"type": run.spec.model_type, **run.spec.model_dump()}
        (self.out / "run.json").write_text(json.dumps(resolved, indent=2) + "\n")
        self.file = self.enter_context((self.out / "metrics.jsonl").open("w", buffering=1))
        show_logs()
        stderr.print(summary.headline(run, mesh), summary.rank_table(run))
        self.bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}"),
            console=stderr,
            disable=not stderr.is_terminal,
            redirect_stdout=False,
        )
        if stderr.is_terminal:
            self.enter_context(self.bar)
        self.task = self.bar.add_task("", total=self.steps)
        self.logged = -float("inf")

    def record(self, metrics: Metrics) -> None:
        if not self.active:
            return
        self.file.write(json.dumps(asdict(metrics)) + "\n")
        self.bar.update(self.task, completed=metrics.step, description=str(metrics))
        if not stderr.is_terminal and time.monotonic() > self.logged + _LOG_SECONDS:
            stderr.print(f"step {metrics.step}/{self.steps}  {metrics}")
            self.logged = time.monotonic()
        if metrics.step == self.steps:
            self.close()
            stdout.print(
                f"step {metrics.step}: loss {metrics.loss:.4f}; metrics in {self.file.name}",
                soft_wrap=True,
            )
