"""One transformer definition, any framework, any parallel layout, the same run."""

from polyshard.core.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from polyshard.core.loss import ParallelCrossEntropy
from polyshard.core.mesh import init
from polyshard.models import GPT2Spec, LlamaSpec
from polyshard.models.causal_lm import build
from polyshard.models.generation import generate
from polyshard.weights.huggingface import load
from polyshard.weights.tokenizer import load_tokenizer

__all__ = [
    "ColumnParallelLinear",
    "GPT2Spec",
    "LlamaSpec",
    "ParallelCrossEntropy",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "build",
    "generate",
    "init",
    "load",
    "load_tokenizer",
]
