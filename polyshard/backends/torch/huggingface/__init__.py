"""What is done to, and with, transformers' own models."""

from polyshard.backends.torch.huggingface.patching import patch, unpatch
from polyshard.backends.torch.huggingface.sharding import shard
from polyshard.backends.torch.huggingface.tracing import trace

__all__ = ["patch", "shard", "trace", "unpatch"]
