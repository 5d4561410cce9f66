import os

import pytest

import polyshard
from tests import oracle, runs
from tests.ranks import Ranks

# Told, not detected, so that a backend which should work and does not is a failure.
BACKENDS = os.environ.get("POLYSHARD_BACKENDS", "torch,paddle,oneflow").split(",")


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["POLYSHARD_CACHE"] = str(tmp_path_factory.mktemp("tokens"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with run.toml and its text."""
    runs.write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def mesh(backend):
    return polyshard.init(backend, device="cpu")


@pytest.fixture(scope="session")
def ops(mesh):
    return mesh.backend


@pytest.fixture(scope="session")
def ranks(backend):
    with Ranks(backend) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """From the name of one of `oracle.MODELS` to a folder that transformers saved it in."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            oracle.make(name).save_pretrained(root / name)
        return root / name

    return folder


def pytest_generate_tests(metafunc):
    """`layout` takes the values of the test's `layouts` mark."""
    if mark := metafunc.definition.get_closest_marker("layouts"):
        values = [
            pytest.param(text, marks=[pytest.mark.slow] if text != "tp=1" else [])
            for text in mark.args
        ]
        metafunc.parametrize("layout", values)
