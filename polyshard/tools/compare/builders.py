"""Comparing the modules that two functions build, each in a process of its own."""

from __future__ import annotations

import importlib.util
import signal
import symtable
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from polyshard.console import log
from polyshard.core.errors import InputError, RunError, suggest
from polyshard.launch.launcher import Result, run_on_ranks
from polyshard.tools.compare.comparison import Options, hold_to, record
from polyshard.tools.compare.records import Recording
from polyshard.tools.compare.report import Report
from polyshard.tools.compare.subject import Subject


def compare_builders(reference: str, candidate: str, options: Options) -> Report:
    """Run two builders, each given as FILE.py:FUNCTION, and compare the modules they return."""
    for builder in (reference, candidate):
        _parse(builder)
    with tempfile.TemporaryDirectory(prefix="polyshard-") as folder:
        log(f"running the reference, {reference}")
        _in_own_process(_record_reference, reference, options, Path(folder))
        log(f"running the candidate, {candidate}")
        return _in_own_process(_check_candidate, candidate, options, Path(folder))


def _in_own_process(
    function: Callable[[str, Options, Path], Result], builder: str, options: Options, folder: Path
) -> Result:
    """Call `function` on a single new rank, and name the builder if that fails."""
    try:
        return run_on_ranks(function, builder, options, folder, ranks=1, shows_warnings=True)
    except RunError as error:
        raise RunError(str(error).replace("rank 0", builder, 1)) from None


def _parse(builder: str) -> tuple[Path, str]:
    """Return a builder's file and function name, checked without running the file."""
    file, _, function = builder.rpartition(":")
    if not (file.endswith(".py") and function.isidentifier()):
        raise InputError(f"{builder!r} is not FILE.py:FUNCTION; write one such as model.py:build")
    if not Path(file).is_file():
        raise InputError(f"{file} does not exist; give the path of the file that has {function}")
    try:
        table = symtable.symtable(Path(file).read_text("utf-8-sig"), file, "exec")
    except (SyntaxError, ValueError, OSError) as error:
        raise InputError(f"{file} cannot be read as Python ({error}); correct it") from None
    names = table.get_identifiers()
    if function not in names:
        raise InputError(f"{file} has no function {function!r}; {suggest(function, names)}")
    return Path(file).resolve(), function


def _build(builder: str) -> tuple[Any, ...]:
    """Call a builder, and return its module followed by any inputs."""
    file, function = _parse(builder)
    sys.path.insert(0, str(file.parent))  # as for a script, so that it can import its neighbours
    name = file.stem if file.stem not in sys.modules else "__builder__"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.argv = [str(file)]
    try:
        spec.loader.exec_module(module)
        built = getattr(module, function)()
    except (Exception, SystemExit) as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        lines = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        raise InputError(f"{builder} fails; it must run without arguments\n{lines}") from None
    finally:  # Paddle's handler would print a crash report when the launcher ends this process
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return built if isinstance(built, tuple) and built else (built,)


def _record_reference(builder: str, options: Options, folder: Path) -> None:
    module, *inputs = _build(builder)
    subject = Subject(module, "reference")
    if not inputs:
        raise InputError(f"{builder} gives no inputs; return them too, as in `return model, x`")
    record(subject, inputs, options.tolerance).save(folder)


def _check_candidate(builder: str, options: Options, folder: Path) -> Report:
    """Compare the candidate with the recording that `_record_reference` has left in `folder`."""
    module, *inputs = _build(builder)
    subject = Subject(module, "candidate")
    reference = Recording.load(folder)
    has_as_many = len(inputs) == len(reference.inputs)
    if inputs and not (has_as_many and all(map(np.array_equal, inputs, reference.inputs))):
        raise InputError(
            f"{builder} gives other inputs than the reference's, which both get; return only "
            "the module there"
        )
    options.check_names(reference, subject.recording())
    return hold_to(reference, subject, options)
