"""Calling a user's functions, plain or async, under one deadline."""

from __future__ import annotations

import asyncio
import functools
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any

from polyshard.core.parallel.mesh import Mesh
from polyshard.launch.failure import Stopped
from polyshard.launch.rank_guards import stop_signal

_OURS = f"{Path(__file__).parents[1]}/"
_SIGNAL = signal.SIGURG  # which programs leave unused, and which is ignored if it comes late
_INSIST_SECONDS = 0.2  # between the interruptions of a function that goes on


@dataclass(eq=False)
class Call:
    """A call to make, and then its outcome. It has none if another call used up the time."""

    label: str  # the subject of a sentence about it
    function: Callable[[], Any]
    has_returned: bool = False
    value: Any = None
    error: BaseException | None = None
    timed_out_after: float | None = None  # seconds

    @property
    def failure(self) -> str | None:
        """The sentence that says how the call itself failed, if it did."""
        if self.timed_out_after is not None:
            return (
                f"{self.label} had not returned after {self.timed_out_after:g} s, which is half of "
                "parallel.timeout"
            )
        return None if self.error is None else f"{self.label} raised {_described(self.error)}"


def seconds_allowed(mesh: Mesh) -> float:
    """Return the time for one phase of calls. Ranks that wait for it are then still there."""
    return mesh.backend.job.timeout / 2


def make_calls(calls: Sequence[Call], seconds: float) -> None:
    """Make the calls, and note each one's outcome in it. Either all have one, or one timed out.

    Plain functions run in turn. The coroutines of async ones run together, on another thread.
    Afterwards the working directory is put back, since a run's paths may be relative to it.

    A call that is under way when the run is asked to stop is made again. The signal may have ended
    a process that the function had started, and so changed its result.
    """
    deadline, folder, signalled = time.monotonic() + seconds, Path.cwd(), stop_signal()
    tasks: dict[Future[Call], Call] = {}
    try:
        with _interrupted_at(deadline) as call_plainly:
            for call in calls:
                call_plainly(call)
                if time.monotonic() >= deadline:
                    call.has_returned, call.timed_out_after = False, seconds
                    return
                if inspect.isawaitable(call.value):
                    awaited, call.value, call.has_returned = call.value, None, False
                    tasks[asyncio.run_coroutine_threadsafe(_await(call, awaited), _loop())] = call
        done, late = wait(tasks, deadline - time.monotonic())
        if tasks and not late and stop_signal() != signalled:
            make_calls(list(tasks.values()), deadline - time.monotonic())
            return
        for task in done:
            vars(tasks[task]).update(vars(task.result()))
        if late:
            # A coroutine that blocks holds up the others, which are not to blame.
            blocking = asyncio.current_task(_loop())
            culprits = [call for task, call in tasks.items() if task in late]
            if blocking:
                culprits = [x for x in culprits if blocking.get_name() == str(id(x))] or culprits
                _loop.cache_clear()
            for call in culprits:
                call.timed_out_after = seconds
    finally:
        for task in tasks:
            task.cancel()
        os.chdir(folder)


def _call(call: Call) -> None:
    try:
        call.value, call.has_returned = _enter(call.function), True
    except (KeyboardInterrupt, Stopped):
        raise
    except BaseException as error:
        call.error = error


def _enter(function: Callable[[], Any]) -> Any:
    """Call `function`. Only the frames under this one are ever interrupted."""
    return function()


async def _await(call: Call, awaited: Awaitable[Any]) -> Call:
    """Return a copy of the call with its outcome. The call's own may by then be a time-out."""
    if task := asyncio.current_task():
        task.set_name(str(id(call)))
    try:
        return replace(call, value=await awaited, has_returned=True)
    except BaseException as error:
        return replace(call, error=error)


def _described(error: BaseException) -> str:
    """Return an exception's type and text, and the last line that it passed in the user's file."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if _OURS not in x.filename]
    own = [x for x in frames if "-packages/" not in x.filename] or frames
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    if not own:
        return text
    last = [frame for frame in own if frame.filename == own[0].filename][-1]
    return f"{text} ({last.filename}, line {last.lineno})"


# Plain functions


class _TimeIsUp(BaseException):
    """The interruption of a function, which `except Exception` does not catch."""


@contextmanager
def _interrupted_at(deadline: float) -> Iterator[Callable[[Call], object]]:
    """Yield a function that makes a plain call, and returns by the deadline.

    The call is made on the main thread if this is that, since many functions set an alarm, which
    they can do only there. Elsewhere it gets a thread of its own, which may be left behind.
    """
    main = threading.main_thread()
    if threading.current_thread() is not main:
        yield lambda call: wait([_Daemons().submit(_call, call)], deadline - time.monotonic())
        return
    is_over, tracer, attempts = threading.Event(), sys.gettrace(), 0
    signalled = stop_signal()  # as it was when the latest call began

    def call_plainly(call: Call) -> None:
        nonlocal signalled
        signalled = stop_signal()
        _call(call)
        if stop_signal() != signalled and not inspect.isawaitable(call.value):
            call.has_returned, call.value, call.error = False, None, None
            call_plainly(call)

    def must_end() -> bool:
        return time.monotonic() >= deadline or stop_signal() != signalled

    def send_signals() -> None:
        while not is_over.wait(_INSIST_SECONDS):
            if must_end():
                signal.pthread_kill(main.ident or 0, _SIGNAL)

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal attempts
        stack = [each for each, _ in traceback.walk_stack(frame)][::-1]
        codes = [each.f_code for each in stack]
        if not must_end() or _enter.__code__ not in codes:
            return
        if attempts and (frames := stack[codes.index(_enter.__code__) + 1 :]):
            # A loop has a bare `except`. Each frame in turn is made to raise again from there.
            sys.settrace(lambda *_: None)
            frames[(attempts - 1) % len(frames)].f_trace = _raise_at_next_line
        attempts += 1
        raise _TimeIsUp

    previous = signal.signal(_SIGNAL, interrupt)
    try:
        threading.Thread(target=send_signals, daemon=True).start()
        yield call_plainly
    finally:
        is_over.set()
        signal.signal(_SIGNAL, previous or signal.SIG_DFL)
        if attempts > 1:
            sys.settrace(tracer)


def _raise_at_next_line(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "line":
        raise _TimeIsUp
    return _raise_at_next_line


# Async functions


class _Daemons(ThreadPoolExecutor):
    """An executor whose threads do not keep the process alive if they never return."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """Return the loop of all coroutines. It lasts, since a user's clients and locks bind to it."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Daemons())

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # of a task, whose waiter gets it too
                loop.run_forever()

    _Daemons().submit(run)
    return loop
