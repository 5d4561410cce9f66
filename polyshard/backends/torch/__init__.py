"""The PyTorch plugin. Importing it does not import PyTorch."""

import importlib
import os
import sys
from contextlib import suppress
from functools import partial

from polyshard.core.backend import Backend
from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.core.registry import BackendPlugin, hookimpl


@hookimpl
def polyshard_backend() -> BackendPlugin:
    huggingface = partial(importlib.import_module, f"{__name__}.huggingface")
    inspector = partial(importlib.import_module, f"{__name__}.inspector")
    return BackendPlugin(
        name="torch",
        framework="torch",
        fix="run: pip install 'polyshard[torch]'",
        load=_load,
        joined=_joined,
        huggingface=huggingface,
        fuses=True,
        inspector=inspector,
    )


def _load(job: Job) -> type[Backend]:
    if sys.platform == "linux":  # huge pages for large tensors: fewer page faults and TLB misses
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    import torch

    from polyshard.backends.torch.backend import TorchBackend

    if os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1":  # as NVIDIA's containers have it
        torch.set_float32_matmul_precision("highest")
    return TorchBackend


def _joined() -> Job | None:
    """Return the job that the user's program has joined through torch.distributed, if any."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    rank, size = dist.get_rank(), dist.get_world_size()
    with suppress(InputError):
        job = Job.current()
        if (job.rank, job.size) == (rank, size):
            return job
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    return Job(rank, size, local_rank=local_rank, local_size=size, local_size_is_guessed=True)
