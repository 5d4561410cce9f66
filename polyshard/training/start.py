"""Starting a run, from the command or from Python, in this process or on local ranks."""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.launch import launcher
from polyshard.launch.failure import Stopped
from polyshard.settings import Settings
from polyshard.training import loop
from polyshard.training.config import RunConfig, read_config
from polyshard.training.records.folder import RunFolder
from polyshard.training.run import Run
from polyshard.weights import auto_tokenizer
from polyshard.weights.hub import Source, expand


def train(config: Source | Mapping[str, Any], on_step: loop.OnStep | None = None) -> dict[str, Any]:
    """Train, or resume, as `polyshard train` does. Returns the last step's metrics.

    `config` is the path of a TOML file, or a dict with its content. The ranks that the layout needs
    are started from here, unless this process is one already. `on_step(metrics)` is called once for
    each step: in this process, or if it is one of several ranks, on the first.
    """
    if not isinstance(config, str | os.PathLike | Mapping):
        raise InputError(f"config is {config!r}; give the path of a TOML file, or a dict")
    if on_step is not None and not callable(on_step):
        raise InputError(f"on_step is {on_step!r}; give a function that takes a dict of metrics")
    try:
        return start(
            read_config(config if isinstance(config, Mapping) else expand(config)), on_step
        )
    except Stopped as stopped:
        if stopped.code == 128 + signal.SIGINT:  # the run is saved, and a notebook lives on
            raise KeyboardInterrupt from None
        raise


def start(config: RunConfig, on_step: loop.OnStep | None = None) -> dict[str, Any]:
    layout = config.parallel.layout
    is_rank, run = launcher.is_rank(layout), Run.prepare(config)
    if Job.current().rank == 0:
        RunFolder(run).check()
    if is_rank:
        return loop.train(run, on_step)
    with tempfile.NamedTemporaryFile(prefix="polyshard-", suffix=".jsonl") as lines:

        def pass_on() -> None:
            while on_step and (line := lines.readline()):
                if not line.endswith(b"\n"):  # it is being written
                    lines.seek(-len(line), os.SEEK_CUR)
                    return
                on_step(json.loads(line))

        task = _Task(config=config, lines=lines.name if on_step else os.devnull)
        launcher.launch_module(__name__, task, layout, saves=True, meanwhile=pass_on)
    return RunFolder(run).last_metrics()


class _Task(Settings):
    config: RunConfig
    lines: str  # a file through which the metrics reach the process that started the ranks

    def run(self) -> None:
        auto_tokenizer.imports_torch = False
        with Path(self.lines).open("a", buffering=1) as lines:
            loop.train(Run.prepare(self.config), lambda line: lines.write(json.dumps(line) + "\n"))


if __name__ == "__main__":  # a rank that `start` started
    _Task.model_validate_json(Path(sys.argv[1]).read_bytes()).run()
