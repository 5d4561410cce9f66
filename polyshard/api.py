"""The names that `polyshard` exports."""

from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from polyshard.core.nn.loss import ParallelCrossEntropy
from polyshard.core.parallel.mesh import init
from polyshard.generation.decoding import generate
from polyshard.models import GPT2Spec, LlamaSpec, Seq2SeqSpec, T5Spec
from polyshard.models.build import build
from polyshard.models.custom_loop import clip_grad_norm, forward_backward, gather_state_dict
from polyshard.models.transformers_adapter import patch, shard, unpatch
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
    "clip_grad_norm",
    "forward_backward",
    "gather_state_dict",
    "generate",
    "init",
    "load",
    "load_tokenizer",
    "patch",
    "save",
    "shard",
    "unpatch",
]
