"""The names that `polyshard` exports."""

from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from polyshard.core.nn.loss import ParallelCrossEntropy
from polyshard.core.parallel.mesh import init
from polyshard.generation.calls import generate, sample
from polyshard.interop.custom_loop import clip_grad_norm, forward_backward
from polyshard.interop.state_dict import gather_state_dict, load_state_dict
from polyshard.interop.transformers_models import patch, shard, unpatch
from polyshard.lora.attach import add_lora
from polyshard.models import SPECS
from polyshard.models.build import build
from polyshard.models.built_in import *  # noqa: F403
from polyshard.models.interface.log_probs import log_probs
from polyshard.tracing.traceable import traceable
from polyshard.training.evaluation import evaluate
from polyshard.training.loop import StopTraining
from polyshard.training.start import train
from polyshard.training.trainer import Trainer
from polyshard.weights.checkpoints.saving import save
from polyshard.weights.export.folder import export
from polyshard.weights.loading import load, load_tokenizer

# fmt: off
__all__ = [  # noqa: RUF022
    "init", "build", "load", "save", "load_tokenizer", "generate", "sample", "add_lora",
    "log_probs", "train", "StopTraining", "evaluate", "export", "Trainer", "traceable",
    "forward_backward", "clip_grad_norm", "gather_state_dict", "load_state_dict",
    "ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding", "ParallelCrossEntropy",
    "shard", "patch", "unpatch",
]
# fmt: on
__all__ += [spec.__name__ for spec in SPECS.values()]
