"""What a backend or a model in another package is written with."""

from polyshard.core.attention.kernel import Kernel
from polyshard.core.attention.layer import DotProductAttention
from polyshard.core.backend import AdamStep, Backend
from polyshard.core.dropout import Dropout
from polyshard.core.group import Group, ThroughHost
from polyshard.core.inference import InferenceBackend
from polyshard.core.module import Module
from polyshard.core.norms import LayerNorm, RMSNorm
from polyshard.core.placement import Block
from polyshard.core.registry import BackendPlugin, hookimpl
from polyshard.core.sharding import Split, split_heads
from polyshard.models.rope import RotaryEmbedding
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
