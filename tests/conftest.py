import os

import pytest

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


@pytest.fixture
def torch_ranks(ranks):
    """For a test of PyTorch alone."""
    return ranks


def pytest_collection_modifyitems(items):
    def applies(item):
        params = getattr(getattr(item, "callspec", None), "params", {})
        if mark := item.get_closest_marker("only"):
            return params["backend"] in mark.args
        return "torch_ranks" not in item.fixturenames or params["backend"] == "torch"

    items[:] = filter(applies, items)
