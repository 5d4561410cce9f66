"""One transformer definition, any framework, any parallel layout, the same run."""

from polyshard.core.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from polyshard.core.loss import ParallelCrossEntropy
from polyshard.core.mesh import init
from polyshard.models import GPT2Spec, LlamaSpec, Seq2SeqSpec, T5Spec
from polyshard.models.build import build
from polyshard.models.generation import generate
from polyshard.weights.saving import save
from polyshard.weights.stored import load, load_tokenizer

__all__ = [
    "ColumnParallelLinear",
    "GPT2Spec",
    "LlamaSpec",
    "ParallelCrossEntropy",
    "RowParallelLinear",
    "Seq2SeqSpec",
    "T5Spec",
    "VocabParallelEmbedding",
    "build",
    "generate",
    "init",
    "load",
    "load_tokenizer",
    "save",
]
