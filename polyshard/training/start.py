"""Starting a run, from the command or from Python, in this process or on local ranks."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.data.given_rows import ROWS, as_files
from polyshard.launch import launcher
from polyshard.launch.failure import Stopped
from polyshard.storage.hub import Source, expand
from polyshard.tokenization import auto_tokenizer
from polyshard.training import loop
from polyshard.training.config_file import parse_values, read_values
from polyshard.training.history import History
from polyshard.training.records.folder import RunFolder, check_not_in_use
from polyshard.training.run import Run


def train(config: Source | Mapping[str, Any], on_step: loop.OnStep | None = None) -> dict[str, Any]:
    """Train, or resume, as `polyshard train` does. Return the last step's metrics.

    `config` is the path of a TOML file or a run folder, or a dict with a file's content. There,
    `data.path` and `data.validation` may also be rows: a list of dicts, or a `datasets.Dataset`.
    The ranks that the layout needs are started from here, unless this process is one already.

    `on_step(metrics)` is called after each step: in this process, or if it is one of several ranks,
    on the first. It may raise `StopTraining`.
    """
    if not isinstance(config, str | os.PathLike | Mapping):
        raise InputError(f"config is {config!r}; give a TOML file, a run folder or a dict")
    if on_step is not None and not callable(on_step):
        raise InputError(f"on_step is {on_step!r}; give a function that takes a dict of metrics")
    try:
        return start(
            read_values(config if isinstance(config, Mapping) else expand(config)), on_step
        )
    except Stopped as stopped:
        if stopped.code == 128 + signal.SIGINT:  # the run is saved, and a notebook lives on
            raise KeyboardInterrupt from None
        raise


def prepare(values: Mapping[str, Any]) -> Run:
    """Return the run that a command's settings describe, with its folder's settings filled in."""
    history = History.read(expand(values["out"]))
    values, inherited = history.fill_in(values)
    return Run.prepare(parse_values(values), replace(history, inherited=inherited))


def start(values: dict[str, Any], on_step: loop.OnStep | None = None) -> dict[str, Any]:
    """Train with the settings that a command has given, and return the last step's metrics."""
    out = values["out"]
    if not isinstance(out, str) or not out:
        raise InputError(f"out is {out!r}; give the path of a folder")
    if Job.current().rank == 0:
        check_not_in_use(expand(out))
    with _rows_as_files(expand(out), values) as values:
        return _start(values, on_step)


def _start(values: dict[str, Any], on_step: loop.OnStep | None) -> dict[str, Any]:
    run = prepare(values)
    try:
        layout = run.config.parallel.layout
        is_rank = launcher.is_rank(layout)
        if Job.current().rank == 0:
            RunFolder(run).check()
        if is_rank:
            return loop.train(run, on_step)
    finally:
        run.release()

    def should_stop(line: dict[str, Any]) -> bool:
        try:
            if on_step:
                on_step(line)
        except loop.StopTraining:
            return True
        return False

    return launcher.run_on_ranks(
        _train_on_rank,
        values,
        ranks=layout.size,
        callback=should_stop if on_step else None,
        saves=True,
    )


def _train_on_rank(
    values: dict[str, Any], callback: Callable[[dict[str, Any]], bool] | None = None
) -> dict[str, Any]:
    """Train on a launched rank. `callback` takes a step's metrics, and says whether to stop."""

    def on_step(metrics: dict[str, Any]) -> None:
        if callback and callback(metrics):
            raise loop.StopTraining

    auto_tokenizer.imports_torch = False
    return loop.train(prepare(values), on_step)


@contextmanager
def _rows_as_files(out: Path, values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the settings with any rows of data replaced by files in the run folder.

    Rows that a program has given cannot be fetched again, so a run that uses them keeps them.
    """
    data = values.get("data")
    if not isinstance(data, dict):
        yield values  # `prepare` refuses the section, or fills it in from the folder
        return

    def is_recorded(path: Path) -> bool:
        if Job.current().rank > 0:
            return True
        record = out / "run.json"
        return record.is_file() and path.name.encode() in record.read_bytes()

    with as_files(data, out / ROWS, is_recorded) as section:
        yield values | {"data": section}
