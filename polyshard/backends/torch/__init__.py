"""The PyTorch plugin. Importing it does not import PyTorch."""

from polyshard.core.backend import Backend
from polyshard.core.job import Job
from polyshard.core.registry import BackendPlugin, hookimpl


@hookimpl
def polyshard_backend() -> BackendPlugin:
    return BackendPlugin("torch", "torch", "run: pip install 'polyshard[torch]'", _load)


def _load(job: Job) -> type[Backend]:
    from polyshard.backends.torch.backend import TorchBackend

    return TorchBackend
