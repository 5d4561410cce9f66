import subprocess
import sys

import pytest

import polyshard
from polyshard.core.blueprint import blueprint
from polyshard.core.job import Job, cores


def test_tensor_parallel_ranks_are_neighbours():
    mesh = blueprint({"tp": 2, "pp": 3, "dp": 2}, rank=7)
    assert (mesh.tp.ranks, mesh.dp.ranks, mesh.pp.ranks) == ((6, 7), (5, 7), (3, 7, 11))
    assert (mesh.tp.rank, mesh.dp.rank, mesh.pp.rank) == (1, 1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "pytorch"}, "unknown backend 'pytorch'; did you mean 'torch'"),
        ({"backend": "jax"}, "choose from oneflow, paddle, torch"),
        ({"tp": 2, "pp": 2}, "needs 4 rank.*has 1.*polyshard launch --nproc 4"),
        ({"dp": 0}, "dp is 0"),
        ({"device": "tpu"}, "choose from auto, cpu, cuda"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        polyshard.init(**arguments)


def test_too_few_gpus_is_an_error_and_not_a_fallback(ops):
    job = Job(local_size=len(ops.gpus()) + 1)
    with pytest.raises(ValueError, match=r"needs a GPU for each.*use device 'cpu'"):
        type(ops)(job, "cuda")


def test_cores_are_divided_among_local_ranks(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [Job(local_size=n).threads for n in (1, cores(), 99 * cores())] == [cores(), 1, 1]
    monkeypatch.setenv("OMP_NUM_THREADS", "3,2")
    assert Job(local_size=8).threads == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "0")
    with pytest.raises(ValueError, match="OMP_NUM_THREADS is '0'"):
        _ = Job().threads


def test_half_a_launchers_variables_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="WORLD_SIZE is 2 but RANK is not set"):
        polyshard.init()


def run(code):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return done.stdout + done.stderr


@pytest.mark.slow
def test_listing_backends_imports_no_framework():
    code = """
import sys, polyshard, polyshard.cli
backends = sorted(polyshard.core.registry.discover()[0])
print(backends, set(backends) & set(sys.modules))
"""
    assert run(code) == "['oneflow', 'paddle', 'torch'] set()\n"


@pytest.mark.slow
def test_starting_a_backend_is_silent_and_leaves_no_launcher_variables(backend):
    code = f"""
import logging, os, polyshard
before = dict(os.environ)
polyshard.init("{backend}")
changed = [k for k in ("RANK", "MASTER_PORT", "OMP_NUM_THREADS") if os.getenv(k) != before.get(k)]
print(changed, logging.getLevelName(logging.root.level))
"""
    assert run(code) == "[] WARNING\n"
