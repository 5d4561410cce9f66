"""What a backend or a model in another package is written with."""

from polyshard.core.attention.kernel import Kernel
from polyshard.core.backend import Backend
from polyshard.core.base.kernels import AdamStep
from polyshard.core.group import Group, ThroughHost
from polyshard.core.inference import InferenceBackend
from polyshard.core.nn.attention import DotProductAttention
from polyshard.core.nn.dropout import Dropout
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import LayerNorm, RMSNorm
from polyshard.core.nn.rope import RotaryEmbedding
from polyshard.core.parallel.sharding import Split, split_heads
from polyshard.core.pipeline.placement import Block
from polyshard.core.registry import BackendPlugin, hookimpl
from polyshard.models.spec import Spec

__all__ = [
    "AdamStep",
    "Backend",
    "BackendPlugin",
    "Block",
    "DotProductAttention",
    "Dropout",
    "Group",
    "InferenceBackend",
    "Kernel",
    "LayerNorm",
    "Module",
    "RMSNorm",
    "RotaryEmbedding",
    "Spec",
    "Split",
    "ThroughHost",
    "hookimpl",
    "split_heads",
]
