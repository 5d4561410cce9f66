"""The PaddlePaddle plugin. Importing it does not import Paddle."""

import importlib
import logging
import os
import warnings
from functools import partial

from polyshard.core.backend import Backend
from polyshard.core.job import Job, environment
from polyshard.core.machine.devices import cpu_has
from polyshard.core.registry import BackendPlugin, hookimpl


@hookimpl
def polyshard_backend() -> BackendPlugin:
    inspector = partial(importlib.import_module, f"{__name__}.inspector")
    fix = "run: pip install 'polyshard[paddle]'"
    return BackendPlugin(
        name="paddle", framework="paddle", fix=fix, load=_load, inspector=inspector
    )


def tune_mkl() -> None:
    """Have Paddle's MKL use AVX on AMD's processors, where it would take its slowest kernels."""
    if cpu_has("AuthenticAMD", "avx2"):
        has_avx512 = cpu_has("avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl")
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "7" if has_avx512 else "5")  # 5 is AVX2


def _load(job: Job) -> type[Backend]:
    tune_mkl()
    os.environ.setdefault("GLOG_minloglevel", "2")
    # The import sets OMP_NUM_THREADS to 1 if it was unset, and scolds if it is larger. It also
    # makes every library log at the INFO level.
    level = logging.root.level
    with environment(OMP_NUM_THREADS=None), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No ccache found")
        from polyshard.backends.paddle.backend import PaddleBackend

    logging.root.setLevel(level)
    return PaddleBackend
