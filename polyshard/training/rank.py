"""Runs one rank's program for the launcher, and reports its error instead of printing it.

Usage: python -m polyshard.training.rank REPORT LAUNCHER_PID (SCRIPT | -m MODULE) [ARG ...]
"""

from __future__ import annotations

import ctypes
import json
import os
import runpy
import signal
import sys
import time
import traceback
from pathlib import Path

from polyshard.core.errors import InputError, RunError

_PR_SET_PDEATHSIG = 1


def main(report: str, launcher: str, *program: str) -> None:
    if sys.platform == "linux":  # die with the launcher, even if it is killed outright
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(launcher):
        return
    rank = os.environ["RANK"]
    try:
        _run(program)
        return
    except SystemExit as leaving:
        if leaving.code in (0, None):
            return
        how = (
            f" with status {leaving.code}" if isinstance(leaving.code, int) else f": {leaving.code}"
        )
        is_input, message = False, f"rank {rank} exited{how}"
    except (InputError, RunError) as error:
        is_input, message = isinstance(error, InputError), str(error)
    except BaseException as error:
        is_input, message = False, f"rank {rank} failed\n{_traceback(error)}"
    draft = Path(report).with_suffix(".draft")
    draft.write_text(json.dumps({"time": time.time(), "is_input": is_input, "message": message}))
    draft.rename(report)
    # Leaving would break the peers' connections, and bury this error under theirs.
    while os.getppid() == int(launcher):
        time.sleep(0.5)
    os._exit(1)


def _run(program: tuple[str, ...]) -> None:
    if program[0] == "-m":
        del sys.path[0]  # the working directory, where a folder named `torch` would shadow it
        sys.argv = list(program[1:])
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(program[0]).resolve().parent)
        sys.argv = list(program)
        runpy.run_path(program[0], run_name="__main__")


def _traceback(error: BaseException) -> str:
    """From the program's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


if __name__ == "__main__":
    main(*sys.argv[1:])
