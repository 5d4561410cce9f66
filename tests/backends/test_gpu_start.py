"""Each backend's settings and refusals at its start, and its exit, for the sake of GPUs."""

import importlib
import os
import socket
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from polyshard.core.job import Job
from tests.helpers import as_if_on_a_gpu

IS_TF32_OFF = {
    "torch": "import torch; print(not torch.backends.cuda.matmul.allow_tf32)",
    "paddle": "import paddle; print(not paddle.base.core.get_cublas_switch())",
    "oneflow": "import os; print(os.environ['ONEFLOW_EP_CUDA_ENABLE_TF32_EXECUTION'] == '0')",
}


@pytest.mark.slow
def test_fp32_is_not_tf32(backend):
    """Paddle 2.6 starts with its switch on, and NVIDIA's containers set that variable."""
    before = ""
    if backend == "paddle":
        before = "import paddle; paddle.base.core.set_cublas_switch(True)"
    code = f"{before}\nimport polyshard; polyshard.init({backend!r})\n{IS_TF32_OFF[backend]}"
    variables = {k: v for k, v in os.environ.items() if "TF32" not in k}
    variables["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"
    printed = subprocess.check_output([sys.executable, "-c", code], env=variables, timeout=120)
    assert printed.split()[-1] == b"True"


@pytest.mark.only("paddle", "oneflow")
def test_a_build_without_kernels_for_hopper_is_refused(ops, backend):
    module = importlib.import_module(type(ops).__module__)
    build = ["11.8"] if backend == "paddle" else []
    module.check_build((8, 6), *build)
    with pytest.raises(ValueError, match=r"no kernels for .* 9\.0.*pip install 'polyshard\[torch"):
        module.check_build((9, 0), *build)
    if backend == "paddle":
        module.check_build((9, 0), "12.6")


@pytest.mark.only("oneflow")
def test_oneflows_dropout_makes_no_generator_on_a_gpu(backend, monkeypatch):
    ops = as_if_on_a_gpu(backend).backend
    monkeypatch.delattr("oneflow.Generator")
    ones = ops.tensor(np.ones((300, 200), np.float32))
    first, again, other = (ops.numpy(ops.dropout(ones, 0.25, seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert np.unique(first) == pytest.approx([0, 4 / 3])
    assert ((first == 0) & (other == 0)).mean() == pytest.approx(1 / 16, abs=0.01)


def _paddles_timeout(mesh):
    import paddle

    return paddle.distributed.ParallelEnv().pg_timeout / 1000 - mesh.backend.job.timeout


@pytest.mark.slow
@pytest.mark.only("paddle")
def test_paddles_groups_wait_a_little_longer_than_the_job_does(ranks):
    assert ranks.run("tp=2", _paddles_timeout) == [60, 60]


LEAVING = """
import atexit, polyshard, torch.distributed as dist
atexit.register(lambda: print("still joined:", dist.is_initialized()))
mesh = polyshard.init("torch", tp=2, device="cpu")
mesh.world.exchange(None)
if mesh.rank == 0:
    raise MemoryError
"""


@pytest.mark.slow
def test_a_failed_torch_rank_does_not_wait_to_destroy_its_groups():
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = Job(size=2, local_size=2, port=free.getsockname()[1])
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", LEAVING],
            env=os.environ | replace(job, rank=rank, local_rank=rank).variables(),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for rank in range(2)
    ]
    try:
        printed = [process.communicate(timeout=120)[0].split()[-1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert printed == [b"True", b"False"]
