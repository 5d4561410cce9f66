"""Weights & Biases and MLflow. Each works in a thread, and can neither slow nor end the run."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from polyshard.console import log
from polyshard.training.config import flatten

_PATIENCE = 30  # seconds that the end of a run waits for its trackers


@dataclass(frozen=True)
class _Run:
    folder: Path
    config: dict[str, Any]
    key: str  # the same whenever the run is resumed


def _to_wandb(run: _Run, lines: Iterable[dict[str, Any]]) -> None:
    import wandb

    given = os.environ.get
    settings = wandb.Settings(console="off", quiet=True)
    tracked = wandb.init(
        project=given("WANDB_PROJECT", "polyshard"),
        name=given("WANDB_NAME", run.folder.name),
        id=given("WANDB_RUN_ID", run.key),
        dir=given("WANDB_DIR", run.folder),
        resume="allow",
        settings=settings,
    )
    tracked.config.update(run.config, allow_val_change=True)
    for line in lines:
        tracked.log(line, step=line["step"], commit=True)
    tracked.finish()


def _to_mlflow(run: _Run, lines: Iterable[dict[str, Any]]) -> None:
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or (run.folder / "mlruns").as_uri())
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "polyshard")
    found = client.get_experiment_by_name(name)
    experiment = found.experiment_id if found else client.create_experiment(name)
    if earlier := client.search_runs([experiment], f"tags.polyshard_run = '{run.key}'"):
        client.update_run(tracked := earlier[0].info.run_id, "RUNNING")
    else:
        tags = {"polyshard_run": run.key}
        tracked = client.create_run(experiment, tags=tags, run_name=run.folder.name).info.run_id
        settings = [Param(key, str(value)[:500]) for key, value in flatten(run.config).items()]
        client.log_batch(tracked, params=settings)
    for line in lines:
        now, step = int(time.time() * 1000), line["step"]
        client.log_batch(tracked, [Metric(k, x, now, step) for k, x in line.items() if k != "step"])
    client.set_terminated(tracked)


_TRACKERS = {"wandb": _to_wandb, "mlflow": _to_mlflow}


class Trackers:
    def __init__(
        self, names: Iterable[str], folder: Path, config: dict[str, Any], key: str
    ) -> None:
        self.queues: dict[str, SimpleQueue[Any]] = {name: SimpleQueue() for name in names}
        run = _Run(folder.resolve(), config, key)
        self.threads = [
            threading.Thread(target=self._report, args=(name, run), name=name, daemon=True)
            for name in list(self.queues)
        ]
        for thread in self.threads:
            thread.start()

    def record(self, line: dict[str, Any] | None) -> None:
        """None ends them."""
        for queue in list(self.queues.values()):
            queue.put(line and {name: x for name, x in line.items() if x is not None})

    def close(self) -> None:
        self.record(None)
        deadline = time.monotonic() + _PATIENCE
        for thread in self.threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                log(f"{thread.name} does not answer; metrics.jsonl has every step")

    def _report(self, name: str, run: _Run) -> None:
        try:
            _TRACKERS[name](run, iter(self.queues[name].get, None))
        except (Exception, SystemExit) as error:
            del self.queues[name]
            reason = " ".join(str(error).split())[:300] or type(error).__name__
            log(f"{name} failed ({reason}); the run goes on, and metrics.jsonl has every step")
