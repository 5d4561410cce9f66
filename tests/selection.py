"""Choosing the cases that run on each backend, and the worker that runs each.

Without --every-case, the marks `long`, `one_backend` and `sampled` leave cases out.
"""

import gc
import os
import zlib
from collections import Counter, defaultdict

import pytest

from polyshard_conformance.fixtures import BACKENDS


def pytest_addoption(parser):
    parser.addoption(
        "--every-case", action="store_true", help="ignore the marks long, one_backend and sampled"
    )


def pytest_configure(config):
    """Give each worker cores of its own, since ranks that wait spin on whichever they find."""
    worker = getattr(config, "workerinput", None)
    if worker and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        number = int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[number :: worker["workercount"]] or cores)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = filter(_suits_its_backend, items)
    if not config.getoption("every_case"):
        items[:] = [item for item in items if not item.get_closest_marker("long")]
        items[:] = _sampled(_on_one_backend(items))
    if hasattr(config, "workerinput"):
        for item in items:
            if "ranks" in item.fixturenames:  # one worker starts them
                item.add_marker(pytest.mark.xdist_group(_parameters(item)["backend"]))
        # The quick ones last, so that both workers end together.
        items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_teardown():
    """Freeze live objects, or each full collection would walk four frameworks' millions."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    """List the slowest files too under --durations, since many quick cases add up unseen."""
    count = config.getoption("durations")
    if not count:
        return
    seconds = Counter()
    for reports in terminalreporter.stats.values():
        for report in (each for each in reports if isinstance(each, pytest.TestReport)):
            seconds[report.nodeid.partition("::")[0]] += report.duration
    terminalreporter.write_sep("=", f"slowest {count} files, of {seconds.total():.0f}s in all")
    for path, total in seconds.most_common(count):
        terminalreporter.write_line(f"{total:.0f}s {path}")


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _backends(item):
    """Return the listed backends that the case is for."""
    only = item.get_closest_marker("only")
    allowed = ["torch"] if "torch_ranks" in item.fixturenames else BACKENDS
    return [name for name in allowed if not only or name in only.args]


def _suits_its_backend(item):
    return "backend" not in item.fixturenames or _parameters(item)["backend"] in _backends(item)


def _has_one_rank(item):
    return _parameters(item).get("layout") == "tp=1"


def _on_one_backend(items):
    """Keep each `one_backend` case on the backend that the mark names, or whose turn it is.

    The layout of one rank is quick, so it stays on all of them.
    """
    places = defaultdict(dict)

    def turn(item):
        """Number a case so that backends take turns along each parameter, as in a Latin square."""
        total = zlib.crc32(item.originalname.encode())
        for name, value in _parameters(item).items():
            if name != "backend":
                seen = places[item.function, name]
                total += seen.setdefault(repr(value), len(seen))
        return total

    def runs(item):
        mark = item.get_closest_marker("one_backend")
        if not mark or "backend" not in item.fixturenames or _has_one_rank(item):
            return True
        backends = [name for name in _backends(item) if name in mark.args] or _backends(item)
        return _parameters(item)["backend"] == backends[turn(item) % len(backends)]

    return list(filter(runs, items))


def _sampled(items):
    """Keep a few of each test's `sampled` cases, in which each value of each parameter occurs.

    The cases of one rank are sampled apart, so a value occurs both there and on several ranks.
    """
    tests, left_out = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("sampled"):
            tests[item.function, _has_one_rank(item)].append(item)
    for cases in tests.values():
        left_out |= set(cases) - set(_covering(cases))
    return [item for item in items if item not in left_out]


def _covering(cases):
    """Yield cases until all values occur: each has the most new values, then the least used."""
    values = {case: list(map(repr, _parameters(case).items())) for case in cases}
    uses = Counter()

    def merit(case):
        counts = [uses[value] for value in values[case]]
        # The checksum varies the choice from one test to the next, and is the same in each worker.
        return counts.count(0), -sum(counts), zlib.crc32(case.name.encode())

    while True:
        best = max(cases, key=merit)
        yield best
        uses.update(values[best])
        if all(uses[value] for case in cases for value in values[case]):
            return
