"""`polyshard train`, as every rank runs it: resume, step, validate, save, stop."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from signal import NSIG
from typing import Any, TypeAlias

import numpy as np

from polyshard.console import Progress, log, plain, show_logs, stderr, stdout
from polyshard.core.job import Job
from polyshard.core.parallel.mesh import Mesh
from polyshard.launch.failure import Stopped
from polyshard.launch.supervisor import StopRequest, Watchdog
from polyshard.training.config import flatten
from polyshard.training.profile import Profile
from polyshard.training.records import summary
from polyshard.training.records.folder import RunFolder
from polyshard.training.records.metrics import Recorder
from polyshard.training.run import Run
from polyshard.training.trainer import Diverged, evaluate
from polyshard.weights import durable
from polyshard.weights.checkpoint import step_path
from polyshard.weights.saving import Saving

OnStep: TypeAlias = Callable[[dict[str, Any]], object]

_BY_HOST = ["out", "model.from"]  # paths, which may differ between hosts
_BY_HOST += ["data.path", "data.validation", "data.tokenizer", "data.chat_template"]
_DISK_SECONDS = 120  # the least time to load or save, however short a step's time-out is


def train(run: Run, on_step: OnStep | None = None) -> dict[str, Any]:
    """Rank 0 gives `on_step` each step's metrics, and every rank returns the last of them."""
    config = run.config
    job = replace(Job.current(), timeout=config.parallel.timeout)
    settings = {k: v for k, v in flatten(config.model_dump()).items() if k not in _BY_HOST}
    settings |= run.identity | {"data.validation": run.validation and run.validation.digest}
    with Watchdog(job) as watchdog, RunFolder(run) as folder:
        mesh = config.join(config.parallel.layout, job, settings)
        if mesh.rank == 0:
            show_logs()
        watchdog.beat("loading the model", at_least=_DISK_SECONDS)
        with Loop(run, mesh, folder, watchdog) as loop:
            return loop.run_to_end(on_step)


class Loop(ExitStack):
    def __init__(self, run: Run, mesh: Mesh, folder: RunFolder, watchdog: Watchdog) -> None:
        super().__init__()
        resumed = folder.open(mesh.world)
        run = folder.run = run.with_precision(mesh, resumed)  # which is what gets recorded
        self.run, self.mesh, self.folder, self.watchdog = run, mesh, folder, watchdog
        self.config = run.config.train
        self.done: int = resumed.training["step"] if resumed and resumed.training else 0
        self.last = min(self.config.steps, self.config.stop_after or self.config.steps)
        self.saving: Saving | None = None
        self.recorder: Recorder | None = None
        with ExitStack() as bars:
            self.trainer = run.trainer(mesh, resumed, self._following_reference(bars))
        reference = self.trainer.reference
        self.extras = run.extras | (reference.files() if reference and not mesh.rank else {})
        if mesh.rank == 0:
            stderr.print(plain(summary.headline(run, mesh)), soft_wrap=True)
            stderr.print(summary.rank_table(run))
            folder.rewind(resumed)
            if self.config.profile and self.config.profile[-1] <= self.done < self.last:
                log("the steps of train.profile are past, so none will be traced")
            if self.done < self.last:
                self.recorder = self.enter_context(Recorder(folder, self.done, self.last))

    def _following_reference(self, bars: ExitStack) -> Callable[[int, int], None]:
        @functools.cache
        def bar(total: int) -> Progress:
            bars.close()
            return bars.enter_context(Progress(total, quiet_at_first=True))

        def show(done: int, total: int) -> None:
            self.watchdog.beat("computing DPO's reference")
            if self.mesh.rank == 0:
                bar(total).show(done, f"DPO's reference: pair {done:,}/{total:,}")

        return show

    def run_to_end(self, on_step: OnStep | None) -> dict[str, Any]:
        line, signal, every = {}, 0, self.config.save_every
        stop = self.enter_context(StopRequest())
        while self.done < self.last and not signal:
            self._profile(self.done + 1)
            with self.trainer.span(f"step {self.done + 1}"):
                line = self._step(self.done + 1)
            self.done += 1
            if self.recorder:
                self.recorder.record(line)
                if on_step:
                    on_step(dict(line))
            signal, is_writing = self.sync_stop_flags(stop.signal)
            if signal and self.recorder:
                log(f"saving step {self.done} and stopping; Ctrl-C again stops without saving")
            if signal or self.done == self.last or (every and self.done % every == 0):
                self._save()
            elif not is_writing:
                self._finish_saving()
        self._finish_saving()
        self._profile(None)
        if self.mesh.rank == 0:
            self._conclude(line)
            line = line or self.folder.last_metrics()
        # Nobody leaves, and ends the job, before that is said.
        line = self.mesh.world.exchange(None if self.mesh.rank else line)[0]
        if signal and self.done < self.last:
            raise Stopped(signal)
        return dict(line)

    def _profile(self, upcoming: int | None) -> None:
        """Begin or end the trace, if the `upcoming` step is the first in it or after it."""
        steps, trainer = self.config.profile, self.trainer
        is_traced = steps and upcoming and steps[0] <= upcoming <= steps[-1]
        if is_traced and not trainer.profile:
            trainer.profile = self.enter_context(Profile(self.mesh))
        elif trainer.profile and not is_traced:
            self.watchdog.beat("writing the trace", at_least=_DISK_SECONDS)
            trace, trainer.profile = trainer.profile.finish(), None
            if self.mesh.rank == 0:
                with self.folder.writing():
                    durable.write(path := self.folder.path / "trace.json", trace)
                log(f"wrote {path}, which Perfetto opens")

    def _step(self, number: int) -> dict[str, Any]:
        run, config, trainer = self.run, self.config, self.trainer
        self.watchdog.beat(f"step {number}")
        try:
            samples = run.dataset.step(run.config.seed, number, config.batch_size)
            line = trainer.step(number, samples).as_line()
        except Diverged:  # on every rank alike, so together they can complete a good checkpoint
            self._finish_saving()
            raise
        every = config.eval_every or config.save_every or config.steps
        if run.validation and (number % every == 0 or number == config.steps):
            result = evaluate(
                trainer.model,
                run.validation,
                config.micro_batch_size,
                trainer,
                lambda _: self.watchdog.beat(f"validating step {number}"),
            )
            line |= {f"val_{name}": x for name, x in result.items() if name != "tokens"}
        return line

    def sync_stop_flags(self, signal: int) -> tuple[int, bool]:
        """The signal that any rank has had, and whether any is still writing a checkpoint."""
        ops, flags = self.mesh.backend, np.zeros(NSIG, np.int64)  # one for each signal, from 1
        flags[signal] = 1
        flags[0] = bool(self.saving and self.saving.is_writing)
        if self.mesh.size > 1:
            flags = ops.numpy(self.mesh.world.all_reduce(ops.tensor(flags)))
        return int(np.flatnonzero(flags).max(initial=0)), bool(flags[0])

    def _save(self) -> None:
        self._finish_saving()
        self.watchdog.beat(f"saving step {self.done}", at_least=_DISK_SECONDS)
        self.mesh.world.together(self.folder.check_held)
        if self.recorder:
            self.recorder.sync()
        run, trainer = self.run, self.trainer
        state = trainer.state() | {
            "step": self.done,
            "samples": self.done * self.config.batch_size,
            "identity": run.identity,
            "config": run.config.model_dump(),
            "commit": run.commit,
            "validation": run.validation and run.validation.digest,
        }
        path = step_path(self.folder.path, self.done)
        tensors = trainer.masters.tensors()
        tensors["weight"] = [p for p in tensors["weight"] if not run.is_in_base(p)]
        self.saving = Saving(path, trainer.model, tensors, self.extras, state, base=run.base)

    def _finish_saving(self) -> None:
        saving, self.saving = self.saving, None
        if saving:
            self.watchdog.beat(f"writing {saving.path}", at_least=_DISK_SECONDS)
            self.mesh.world.together(self.folder.check_held)
            saving.finish()
            if self.mesh.rank == 0:
                self.folder.prune()

    def _conclude(self, line: dict[str, Any]) -> None:
        outcome = f"loss {line['loss']:.4f}" if line else "nothing left to do"
        if self.done < self.config.steps:
            how = "raise or remove train.stop_after" if self.done >= self.last else "run again"
            outcome += f"; {how} to resume"
        if self.recorder:
            self.recorder.plot()
            self.recorder.close()
        saved = step_path(self.folder.path, self.done)
        stdout.print(plain(f"step {self.done}: {outcome}; saved in {saved}"), soft_wrap=True)
