"""Reporting to Weights & Biases and MLflow, in a way that can neither slow nor end the run.

Each has a process of its own. A thread would not do: when Python exits, wandb waits for its server
without a limit. The process also outlives a run that is killed, and reports that.
"""

from __future__ import annotations

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, NoReturn, TypeAlias

from polyshard.console import log
from polyshard.launch.helper import helper_command
from polyshard.training.config import flatten
from polyshard.training.records.tracker_feed import Feed, TrackedRun, without_nulls

State: TypeAlias = Literal["finished", "stopped", "failed", "killed"]

_PATIENCE = 30  # seconds that the end of a run waits for its trackers
# wandb itself gives 255 after Ctrl-C, for a run that is to be shown as killed and not as failed.
_WANDB_EXIT_CODES = {"finished": 0, "stopped": 255, "killed": 255, "failed": 1}
_MLFLOW_STATUS = {
    "finished": "FINISHED",
    "stopped": "KILLED",
    "killed": "KILLED",
    "failed": "FAILED",
}


def _to_wandb(run: TrackedRun, feed: Feed) -> None:
    """Continue or start a W&B run, and send it the feed's steps until the training run ends."""
    import wandb

    first_id = os.environ.get("WANDB_RUN_ID", run.key)

    def start(run_id: str) -> Any:
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT", "polyshard"),
            name=os.environ.get("WANDB_NAME", run.folder.name),
            id=run_id,
            dir=os.environ.get("WANDB_DIR", run.folder),
            resume="allow",
            settings=wandb.Settings(console="off", quiet=True),
        )

    attempt = feed.continuable()
    old_id = feed.previous.tracked if feed.previous else first_id
    tracked = None
    after = -1  # the last step that the tracked run already has
    if attempt or not (run.done or feed.previous):
        tracked = start(old_id)
        after = attempt.last_step if attempt else -1
        if not tracked.offline and tracked.starting_step <= after + 1:
            after = tracked.starting_step - 1  # the server may lack steps, as in a new project
        elif not tracked.offline:  # it has another run's steps, and would drop ours
            state = tracked.summary.get("polyshard_state")
            tracked.finish(exit_code=_WANDB_EXIT_CODES.get(state, 0))
            tracked = None
            after = -1
            old_id = ""  # that run is not ours to mark as superseded
    tracked = tracked or start(f"{first_id}-{uuid.uuid4().hex[:6]}")
    feed.begin(tracked.id)
    notes = {"changes": [f"{key}: {history}" for key, history in feed.changes().items()]}
    tracked.config.update(run.config | notes, allow_val_change=True)
    tracked.summary["polyshard_state"] = "running"
    if old_id and old_id != tracked.id and not tracked.offline:
        _mark_superseded_in_wandb(f"{tracked.entity}/{tracked.project}/{old_id}")
    for line in itertools.chain.from_iterable(feed.batches(after)):
        tracked.log(line, step=line["step"], commit=True)
    tracked.summary["polyshard_state"] = feed.state
    tracked.finish(exit_code=_WANDB_EXIT_CODES[feed.state])


def _mark_superseded_in_wandb(path: str) -> None:
    import wandb

    with suppress(Exception):  # the run may have been deleted, or never have been uploaded
        superseded = wandb.Api(timeout=10).run(path)
        superseded.name = f"{superseded.name} (superseded)"
        superseded.tags = [*superseded.tags, "superseded"]
        superseded.update()


def _to_mlflow(run: TrackedRun, feed: Feed) -> None:
    """Continue or start an MLflow run, and send it the feed's steps until the training run ends."""
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag

    client = MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or (run.folder / "mlruns").as_uri())
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "polyshard")
    found = client.get_experiment_by_name(name)
    experiment = found.experiment_id if found else client.create_experiment(name)
    runs = client.search_runs([experiment], f"tags.polyshard_run = '{run.key}'")
    others = {x.info.run_id: x for x in runs if "polyshard_superseded_by" not in x.data.tags}
    attempt = feed.continuable()
    # A copy of the run folder may have added steps of its own, which the ledger knows nothing of.
    last_steps = {key: x.data.tags.get("polyshard_last_step") for key, x in others.items()}
    if attempt and last_steps.get(attempt.tracked) == str(attempt.last_step):
        tracked = others.pop(attempt.tracked).info.run_id
        after = attempt.last_step
        client.update_run(tracked, "RUNNING")
    else:
        created = client.create_run(
            experiment, tags={"polyshard_run": run.key}, run_name=run.folder.name
        )
        tracked = created.info.run_id
        after = -1
        settings = [Param(key, str(value)[:500]) for key, value in flatten(run.config).items()]
        client.log_batch(tracked, params=settings)
    feed.begin(tracked)

    def tag(run_id: str, tags: Mapping[str, object]) -> None:
        client.log_batch(run_id, tags=[RunTag(key, str(x)[-5000:]) for key, x in tags.items()])

    tag(tracked, {"polyshard_state": "running", "polyshard_last_step": ""})
    # A parameter can never be changed, and a tag can.
    tag(tracked, {f"changes.{key}": history for key, history in feed.changes().items()})
    for key, other in others.items():
        tag(key, {"polyshard_superseded_by": tracked})
        status = "KILLED" if other.info.status == "RUNNING" else other.info.status
        client.update_run(key, status, f"{other.info.run_name} (superseded)")
    for lines in feed.batches(after):
        now = int(time.time() * 1000)
        metrics = [
            Metric(key, value, now, line["step"])
            for line in lines
            for key, value in line.items()
            if key != "step"
        ]
        client.log_batch(tracked, metrics)
    tag(tracked, {"polyshard_state": feed.state, "polyshard_last_step": feed.last.get("step", -1)})
    client.set_terminated(tracked, _MLFLOW_STATUS[feed.state])


_TRACKERS = {"wandb": _to_wandb, "mlflow": _to_mlflow}


class Trackers:
    """The trackers' processes, which get lines of JSON: the run, each step, and the final state.

    `done` is the step that the run resumes after, or 0. The folder's metrics.jsonl must have been
    cut back to that step, and its run.json written.
    """

    def __init__(
        self, names: Iterable[str], folder: Path, config: dict[str, Any], key: str, done: int
    ) -> None:
        self.processes = {
            name: subprocess.Popen(
                helper_command(_serve, name),
                stdin=subprocess.PIPE,
                stdout=2,  # standard output is for the run's result
                start_new_session=True,  # so that a signal to the run loses no steps here
            )
            for name in dict.fromkeys(names)
        }
        run = TrackedRun(
            folder=folder.resolve(), config=config, key=key, done=done, patience=_PATIENCE
        )
        self._send(run.model_dump(mode="json"))

    def record(self, line: Mapping[str, Any]) -> None:
        self._send(without_nulls(line))

    def close(self, state: State) -> None:
        """Report how the run ended, and wait for the trackers. Only the first call counts.

        A "stopped" run is saved and can be resumed. One that ends without this call is "killed".
        """
        self._send(state)
        while self.processes:
            name, process = self.processes.popitem()
            with suppress(BrokenPipeError), process:  # closes its input, and waits for it
                pass
            code = process.wait()
            if code:
                log(f"{name} ended with the code {code}; metrics.jsonl has every step")

    def _send(self, value: object) -> None:
        for process in self.processes.values():
            assert process.stdin
            with suppress(BrokenPipeError):  # it has failed, and said so
                process.stdin.write(json.dumps(value).encode() + b"\n")
                process.stdin.flush()


def _serve(name: str) -> None:
    """Pass what `Trackers` writes to standard input on to one tracker, in a helper process."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):  # Slurm signals every process
        signal.signal(number, signal.SIG_IGN)
    run = TrackedRun(**json.loads(sys.stdin.readline()))
    inbox: SimpleQueue[Any] = SimpleQueue()

    def give_up(why: str) -> NoReturn:
        log(f"{name} {why} metrics.jsonl has every step")
        os._exit(0)  # without the tracker's exit hooks

    def listen() -> None:
        """Keep the pipe empty, and end this process soon after the run, however that ended."""
        text = sys.stdin.readline()
        while text.endswith("}\n"):  # a step's metrics. The final state is a string
            inbox.put(json.loads(text))
            text = sys.stdin.readline()
        inbox.put(json.loads(text) if text.endswith("\n") else "killed")
        time.sleep(run.patience)
        give_up("does not answer;")

    threading.Thread(target=listen, daemon=True).start()
    try:
        with (run.folder / f".{name}.polyshard-ledger").open("a+", errors="replace") as ledger:
            feed = Feed(name, run, ledger, inbox)
            _TRACKERS[name](run, feed)
            feed.end()
    except (Exception, SystemExit) as error:
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        give_up(f"failed ({reason}); the run goes on, and")
