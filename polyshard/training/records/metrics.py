"""What rank 0 reports: metrics.jsonl, the trackers' records, a plot, and the progress bar."""

from __future__ import annotations

import io
import json
import os
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from polyshard.console import Progress, log
from polyshard.launch.failure import Stopped
from polyshard.storage import durable
from polyshard.training.records.folder import RunFolder
from polyshard.training.records.trackers import State, Trackers

_SHOWN = {
    "val_perplexity": "perplexity {:,.2f}",
    "val_reward_accuracy": "accuracy {:.1%}",
    "val_reward_margin": "margin {:.3f}",
    "val_reward_chosen": "chosen reward {:.3f}",
}


class Recorder(ExitStack):
    def __init__(self, folder: RunFolder, done: int, last: int) -> None:
        super().__init__()
        self.folder, config = folder, folder.run.config.train
        with folder.writing():
            self.file = self.enter_context(folder.metrics.open("ab", buffering=0))
        self.progress = self.enter_context(Progress(last, done))
        self.board = None
        if config.tensorboard:
            from tensorboardX import SummaryWriter

            board = SummaryWriter(str(folder.path / "tensorboard"), purge_step=done and done + 1)
            self.board = self.enter_context(board)
        self.trackers = Trackers(config.report_to, folder.path, folder.resolved, folder.key, done)
        self.state: State = "failed"  # until the loop says how the run has ended
        self.push(self._close_trackers)

    def _close_trackers(self, kind: type[BaseException] | None, *_: object) -> None:
        is_interrupted = kind and issubclass(kind, Stopped | KeyboardInterrupt)
        self.trackers.close("killed" if is_interrupted else self.state)

    def record(self, line: dict[str, Any]) -> None:
        step, content = line["step"], json.dumps(line).encode() + b"\n"
        with self.folder.writing():
            while content:  # a short write is followed by the one that says why
                content = content[self.file.write(content) :]
        self._pass_on(line)
        self.progress.show(
            step,
            f"step {step}/{self.folder.run.config.train.steps}  loss {line['loss']:.4f}  "
            f"lr {line['lr']:.2e}  {line['tokens_per_s']:,.0f} tokens/s  "
            f"{line['flops_per_s'] / 1e9:,.1f} GFLOP/s"
            + ("" if line["peak_memory"] is None else f"  {line['peak_memory'] / 2**30:.1f} GiB")
            + (f"  expert load {line['expert_load']:.2f}" if "expert_load" in line else ""),
        )
        if line["grad_norm"] is None:
            log(f"step {step}: fp16 overflowed at a loss scale of {line['loss_scale']:g}; skipped")
        if "val_loss" in line:
            _show_validation(line)

    def record_start(self, validated: dict[str, Any]) -> None:
        """Record the validation before the first step, which has no line in metrics.jsonl."""
        self.folder.describe({"initial_validation": validated})
        self._pass_on({"step": 0} | validated)
        _show_validation({"step": 0} | validated)

    def _pass_on(self, line: dict[str, Any]) -> None:
        for name, value in line.items():
            if self.board and name != "step" and value is not None:
                self.board.add_scalar(name, value, line["step"])
        self.trackers.record(line)

    def sync(self) -> None:
        """Before a checkpoint, which must never be ahead of the lines."""
        with self.folder.writing():
            os.fsync(self.file.fileno())

    def plot(self) -> None:
        if not find_spec("matplotlib"):
            return
        from matplotlib.figure import Figure

        initial = self.folder.described["initial_validation"] or {}
        lines = [{"step": 0} | initial, *self.folder.read_metrics()]
        figure, image = Figure(figsize=(7, 4), layout="constrained"), io.BytesIO()
        axes = figure.add_subplot(xlabel="step", ylabel="loss")
        for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
            if points := [(line["step"], line[key]) for line in lines if key in line]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.legend()
        figure.savefig(image, format="png", dpi=120)
        with self.folder.writing():
            durable.write(self.folder.path / "loss.png", image.getvalue())


def _show_validation(line: dict[str, Any]) -> None:
    others = (form.format(line[name]) for name, form in _SHOWN.items() if name in line)
    log(", ".join([f"step {line['step']}: validation loss {line['val_loss']:.4f}", *others]))
