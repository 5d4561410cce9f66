"""Weights & Biases and MLflow, which can neither slow nor end the run.

Each has a process of its own. A thread would not do: when Python exits, wandb waits for its server
without a limit.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from pydantic import BaseModel

from polyshard.console import log
from polyshard.training.config import flatten

_PATIENCE = 30  # seconds that the end of a run waits for its trackers


class _Run(BaseModel):
    folder: Path
    config: dict[str, Any]
    key: str  # the same whenever the run is resumed
    patience: float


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
    """Sends the trackers' processes lines of JSON: the run, each step's metrics, and null."""

    def __init__(
        self, names: Iterable[str], folder: Path, config: dict[str, Any], key: str
    ) -> None:
        self.processes = {
            name: subprocess.Popen(
                [sys.executable, "-m", __name__, name],
                stdin=subprocess.PIPE,
                stdout=2,  # standard output is for the run's result
                start_new_session=True,  # Ctrl-C must not cost it the last steps
            )
            for name in dict.fromkeys(names)
        }
        self._send(
            {"folder": str(folder.resolve()), "config": config, "key": key, "patience": _PATIENCE}
        )

    def record(self, line: dict[str, Any]) -> None:
        self._send({name: x for name, x in line.items() if x is not None})

    def close(self) -> None:
        self._send(None)
        while self.processes:
            name, process = self.processes.popitem()
            with suppress(BrokenPipeError), process:  # which waits for it
                pass
            if code := process.wait():
                log(f"{name} ended with the code {code}; metrics.jsonl has every step")

    def _send(self, value: object) -> None:
        for process in self.processes.values():
            assert process.stdin
            with suppress(BrokenPipeError):  # it has failed, and said so
                process.stdin.write(json.dumps(value).encode() + b"\n")
                process.stdin.flush()


def _serve(name: str) -> None:
    run, lines = _Run(**json.loads(sys.stdin.readline())), SimpleQueue[Any]()

    def give_up(why: str) -> NoReturn:
        log(f"{name} {why} metrics.jsonl has every step")
        os._exit(0)  # without the tracker's exit hooks

    def listen() -> None:
        """Keep the pipe empty, and end this process soon after the run, however that ended."""
        while (line := sys.stdin.readline()).endswith("}\n"):
            lines.put(json.loads(line))
        lines.put(None)
        time.sleep(run.patience)
        give_up("does not answer;")

    threading.Thread(target=listen, daemon=True).start()
    try:
        _TRACKERS[name](run, iter(lines.get, None))
    except (Exception, SystemExit) as error:
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        give_up(f"failed ({reason}); the run goes on, and")


if __name__ == "__main__":
    _serve(sys.argv[1])
