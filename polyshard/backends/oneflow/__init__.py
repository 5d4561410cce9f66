"""The OneFlow plugin. Importing it does not import OneFlow, whose import joins the job."""

import importlib
import os
import platform
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from polyshard.core.backend import Backend
from polyshard.core.base.devices import cpu_has
from polyshard.core.errors import RunError
from polyshard.core.job import Job, environment
from polyshard.core.registry import BackendPlugin, hookimpl

_JOIN_SECONDS = 600


@hookimpl
def polyshard_backend() -> BackendPlugin:
    fix = "run: pip install 'polyshard[oneflow]'"
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        fix = "OneFlow is built for Linux on x86-64 only: use backend 'torch' or 'paddle'"
    elif sys.version_info[:2] != (3, 10):
        fix = (
            f"OneFlow's wheels stop at Python 3.10: make an environment with that, and there {fix}"
        )
    inspector = partial(importlib.import_module, f"{__name__}.inspector")
    return BackendPlugin("oneflow", "oneflow", fix, _load, inspector=inspector)


def _load(job: Job) -> type[Backend]:
    os.environ.setdefault("ONEFLOW_ENABLE_ONEDNN_OPTS", "0")  # broadcasts are 100x slower with it
    os.environ.setdefault("ONEFLOW_EP_CUDA_ENABLE_TF32_EXECUTION", "0")  # or fp32 is 1e-3 off
    os.environ.setdefault("GLOG_minloglevel", "2")
    # Each operator would remember 131,072 shapes and scalars, and every step brings new ones.
    os.environ.setdefault("ONEFLOW_EAGER_TENSOR_INFER_CACHE_SIZE", "256")
    variables: dict[str, str | None] = dict.fromkeys(job.variables())  # unset: it picks its own
    if cpu_has("avx2", "fma"):
        # Its OpenBLAS takes any processor newer than itself for a Pentium 4, at a third the speed.
        variables["OPENBLAS_CORETYPE"] = os.environ.get("OPENBLAS_CORETYPE", "Haswell")  # its best
    if job.threads == 1:
        # Its scheduler thread spins while a worker computes, and takes the other ranks' cores.
        os.environ.setdefault("ONEFLOW_VM_COMPUTE_ON_WORKER_THREAD", "0")
    variables["OMP_NUM_THREADS"] = str(job.threads)
    if job.size > 1 and "oneflow" not in sys.modules:
        job = replace(job, port=job.port + 2)  # under torchrun, MASTER_PORT itself is taken
        job.check_port(job.port)
        variables.update(job.variables())
        variables.update(dict.fromkeys(["http_proxy", "https_proxy"]))  # its gRPC would use them
        if job.rank > 0:
            _wait_for_first_rank(job)
    with environment(**variables), _stderr_only_on_failure():
        from polyshard.backends.oneflow.backend import OneFlowBackend

    return OneFlowBackend


def _wait_for_first_rank(job: Job) -> None:
    """OneFlow's own second try comes ten seconds after the first."""
    deadline = time.monotonic() + _JOIN_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((job.host, job.port), timeout=1):
            return
        time.sleep(0.05)
    raise RunError(f"rank 0 did not open {job.host}:{job.port} within {_JOIN_SECONDS} s")


@contextmanager
def _stderr_only_on_failure() -> Iterator[None]:
    """The import writes notes on InfiniBand and CUDA straight to the file descriptor."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)
