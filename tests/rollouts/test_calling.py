"""A user's functions, plain or async, end by their deadline, whatever they do."""

import asyncio
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from polyshard.rollouts.calling import Call, make_calls


def made(*functions, seconds=20):
    calls = [Call(f"call {i}", function) for i, function in enumerate(functions)]
    make_calls(calls, seconds)
    return calls


def test_coroutines_run_together_on_one_lasting_loop_even_inside_another():
    first, second = asyncio.Event(), asyncio.Event()

    async def meet(mine, theirs):
        mine.set()
        await theirs.wait()
        return asyncio.get_running_loop()

    async def notebook():
        return made(lambda: meet(first, second), lambda: meet(second, first))

    calls = asyncio.run(notebook()) + made(lambda: meet(first, second))
    assert all(call.has_returned for call in calls)
    assert len({call.value for call in calls}) == 1


def test_plain_functions_run_on_the_main_thread_and_leave_the_signals_alone():
    before = signal.getsignal(signal.SIGURG)
    assert made(threading.current_thread)[0].value is threading.main_thread()
    assert signal.getsignal(signal.SIGURG) == before


def test_an_error_is_told_with_the_users_line():
    async def leave():
        sys.exit(3)

    async def in_a_task():
        await asyncio.gather(leave())

    calls = made(lambda: {}["answer"], leave, in_a_task, sys.exit, lambda: 4)
    line = sys._getframe().f_lineno - 1
    assert calls[0].failure == f"call 0 raised KeyError: 'answer' ({__file__}, line {line})"
    assert all(isinstance(call.error, SystemExit) for call in calls[1:4])
    assert (calls[4].value, calls[4].failure) == (4, None)


def spins():
    while True:
        pass


def request():
    try:
        time.sleep(60)
    finally:
        time.sleep(0)


def retries():
    while True:
        try:
            request()
        except:  # noqa: E722
            continue


def gives_up():
    try:
        time.sleep(60)
    except BaseException:
        return 0


async def waits():
    await asyncio.sleep(60)


async def blocks():
    time.sleep(60)


async def waits_for_a_thread():
    await asyncio.to_thread(time.sleep, 6000)


@pytest.mark.parametrize(
    "function", [spins, lambda: retries(), gives_up, waits, blocks, waits_for_a_thread]
)
def test_a_function_that_never_returns_is_the_one_to_time_out(function):
    calls = made(lambda: 1, function, lambda: asyncio.sleep(0), seconds=0.3)
    assert [call.timed_out_after for call in calls] == [None, 0.3, None]
    assert made(lambda: asyncio.sleep(0, "again"))[0].value == "again"


def test_calls_time_out_off_the_main_thread_too():
    with ThreadPoolExecutor() as pool:
        first, second = pool.submit(made, lambda: 1, request, seconds=0.3).result()
    assert first.value == 1
    assert "call 1 had not returned after 0.3 s" in second.failure
