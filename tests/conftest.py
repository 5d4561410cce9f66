import logging
import os
import sys

import pytest

from tests import oracle, runs

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["POLYSHARD_CACHE"] = str(tmp_path_factory.mktemp("tokens"))


@pytest.fixture(autouse=True)
def logs_as_they_were():
    """A command that runs in this process takes over the logger."""
    yield
    logger = logging.getLogger("polyshard")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def without_matplotlib(tmp_path_factory):
    folder = tmp_path_factory.mktemp("startup")
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['matplotlib'] = None")
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch, without_matplotlib):
    """The working directory, with run.toml and its text. A plot would take longer than the run."""
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setenv("PYTHONPATH", str(without_matplotlib), prepend=os.pathsep)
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
