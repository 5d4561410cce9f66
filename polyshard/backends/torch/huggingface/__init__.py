"""Sharding and patching transformers' own models."""

from polyshard.backends.torch.huggingface.patching import patch, unpatch
from polyshard.backends.torch.huggingface.sharding import shard

__all__ = ["patch", "shard", "unpatch"]
