"""What is done to, and with, transformers' own models."""

from polyshard.backends.torch.adapter.patching import patch, unpatch
from polyshard.backends.torch.adapter.sharding import shard
from polyshard.backends.torch.adapter.tracing import trace

__all__ = ["patch", "shard", "trace", "unpatch"]
