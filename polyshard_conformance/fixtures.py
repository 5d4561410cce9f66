"""The pytest plugin that gives a test its `backend`, `mesh`, `ops`, `ranks` and `layout`."""

import os

import pytest

import polyshard
from polyshard_conformance.ranks import DEVICE, Ranks

# The list is given, not detected, so that a backend which should work and does not is a failure.
BACKENDS = os.environ.get("POLYSHARD_BACKENDS", "torch,paddle,oneflow").split(",")


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def mesh(backend):
    return polyshard.init(backend, device=DEVICE)


@pytest.fixture(scope="session")
def ops(mesh):
    return mesh.backend


@pytest.fixture(scope="session")
def ranks(backend):
    with Ranks(backend) as ranks:
        yield ranks


def pytest_configure(config):
    for line in (
        "slow: starts processes, downloads a model or builds an environment",
        "long: left out of the project's own suite, unless --every-case",
        "trains: needs autograd",
        "layouts: the values of `layout`, such as tp=2,pp=2",
    ):
        config.addinivalue_line("markers", line)


def pytest_generate_tests(metafunc):
    """Give `layout` the values of the test's `layouts` mark. Those of several ranks are slow."""
    mark = metafunc.definition.get_closest_marker("layouts")
    if not mark:
        return
    cases = []
    for each in mark.args:
        (text,), marks, _ = pytest.param(each) if isinstance(each, str) else each
        if text != "tp=1":
            marks = (*marks, pytest.mark.slow)
        cases.append(pytest.param(text, marks=marks))
    metafunc.parametrize("layout", cases)
