"""The PaddlePaddle plugin. Importing it does not import Paddle."""

import importlib
import logging
import os
import warnings
from functools import partial

from polyshard.core.backend import Backend
from polyshard.core.base.devices import cpu_has
from polyshard.core.job import Job, environment
from polyshard.core.registry import BackendPlugin, hookimpl


@hookimpl
def polyshard_backend() -> BackendPlugin:
    inspector = partial(importlib.import_module, f"{__name__}.inspector")
    fix = "run: pip install 'polyshard[paddle]'"
    return BackendPlugin("paddle", "paddle", fix, _load, inspector=inspector)


def _load(job: Job) -> type[Backend]:
    if cpu_has("AuthenticAMD", "avx2"):
        # Paddle's MKL otherwise takes its slowest path on these, at a third of the matmul speed.
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
    os.environ.setdefault("GLOG_minloglevel", "2")
    # The import sets OMP_NUM_THREADS to 1 if it was unset, and scolds if it is larger. It also
    # makes every library log at the INFO level.
    level = logging.root.level
    with environment(OMP_NUM_THREADS=None), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No ccache found")
        from polyshard.backends.paddle.backend import PaddleBackend

    logging.root.setLevel(level)
    return PaddleBackend
