"""Which cases run on which backend, and in which of the workers."""

import gc
import os
import zlib
from collections import defaultdict

import pytest

from polyshard_conformance.fixtures import BACKENDS


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="the long ones, and none dealt out")


def pytest_configure(config):
    """Each worker keeps to cores of its own, since ranks that wait spin on whichever they find."""
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores, number = sorted(os.sched_getaffinity(0)), int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[number :: worker["workercount"]] or cores)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    is_brief, places = not config.getoption("every_case"), defaultdict(dict)

    def turn(item, backends):
        """As in a Latin square: along any one parameter, the backends follow each other."""
        total = zlib.crc32(item.originalname.encode())
        for name, value in item.callspec.params.items():
            seen = places[item.function, name]
            total += 0 if name == "backend" else seen.setdefault(repr(value), len(seen))
        return backends[total % len(backends)]

    def runs(item):
        mark = item.get_closest_marker
        if is_brief and mark("long"):
            return False
        if "backend" not in item.fixturenames:
            return True
        allowed = ["torch"] if "torch_ranks" in item.fixturenames else BACKENDS
        backends = [name for name in allowed if not mark("only") or name in mark("only").args]
        if backends and is_brief and mark("dealt") and mark("slow"):
            backends = [turn(item, backends)]
        return backend_of(item) in backends

    items[:] = filter(runs, items)
    if hasattr(config, "workerinput"):
        for item in items:
            if "ranks" in item.fixturenames:  # one worker starts them
                item.add_marker(pytest.mark.xdist_group(backend_of(item)))
        # The quick ones last, so that both workers end together.
        items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_teardown():
    """Or every full collection would walk the millions of objects of four frameworks."""
    gc.collect()
    gc.freeze()


def backend_of(item):
    return item.callspec.params["backend"]
