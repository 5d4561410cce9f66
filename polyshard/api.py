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

# fmt: off
__all__ = [  # noqa: RUF022
    "init", "build", "load", "save", "load_tokenizer", "generate",
    "GPT2Spec", "LlamaSpec", "Seq2SeqSpec", "T5Spec",
    "forward_backward", "clip_grad_norm", "gather_state_dict",
    "ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding", "ParallelCrossEntropy",
    "shard", "patch", "unpatch",
]
# fmt: on
