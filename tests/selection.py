"""Which cases run on which backend, and in which of the workers.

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
    """Each worker keeps to cores of its own, since ranks that wait spin on whichever they find."""
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores, number = sorted(os.sched_getaffinity(0)), int(worker["workerid"].removeprefix("gw"))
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
    """Or every full collection would walk the millions of objects of four frameworks."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    """With --durations, the slowest files too: many quick cases add up unseen."""
    if not (count := config.getoption("durations")):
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
    """The listed backends that the case is for."""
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
        """As in a Latin square: along any one parameter, the backends follow each other."""
        total = zlib.crc32(item.originalname.encode())
        for name, value in _parameters(item).items():
            seen = places[item.function, name]
            total += 0 if name == "backend" else seen.setdefault(repr(value), len(seen))
        return total

    def runs(item):
        mark = item.get_closest_marker("one_backend")
        if not mark or "backend" not in item.fixturenames or _has_one_rank(item):
            return True
        backends = [name for name in _backends(item) if name in mark.args] or _backends(item)
        return _parameters(item)["backend"] == backends[turn(item) % len(backends)]

    return list(filter(runs, items))


def _sampled(items):
    """Of a test's `sampled` cases, keep a few in which each value of each parameter occurs.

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
    """Greedily, the case with the most new values, and then with the least used ones."""
    values = {case: list(map(repr, _parameters(case).items())) for case in cases}
    uses = Counter()

    def merit(case):
        counts = [uses[value] for value in values[case]]
        # The checksum varies the choice from one test to the next, and is the same in each worker.
        return counts.count(0), -sum(counts), zlib.crc32(case.name.encode())

    while True:
        yield (best := max(cases, key=merit))
        uses.update(values[best])
        if all(uses[value] for case in cases for value in values[case]):
            return
