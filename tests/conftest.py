import os

import pytest

from polyshard_conformance.ranks import Ranks
from tests import oracle, runs

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["POLYSHARD_CACHE"] = str(tmp_path_factory.mktemp("tokens"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with run.toml and its text."""
    runs.write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """From the name of one of `oracle.MODELS` to a folder that transformers saved it in."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            oracle.make(name).save_pretrained(root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def torch_ranks():
    with Ranks("torch") as ranks:
        yield ranks


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a backend's ranks run in one worker, which then starts them once."""
    for item in items:
        if "torch_ranks" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("torch"))
        elif "ranks" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.callspec.params["backend"]))
