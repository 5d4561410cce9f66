"""The names that `polyshard` exports."""

from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from polyshard.core.nn.loss import ParallelCrossEntropy
from polyshard.core.parallel.mesh import init
from polyshard.generation.decoding import generate
from polyshard.interop.custom_loop import clip_grad_norm, forward_backward
from polyshard.interop.state_dict import gather_state_dict, load_state_dict
from polyshard.interop.transformers_models import patch, shard, unpatch
from polyshard.lora.attach import add_lora
from polyshard.models.build import build
from polyshard.models.encoder_decoder.seq2seq import Seq2SeqSpec
from polyshard.models.encoder_decoder.t5 import T5Spec
from polyshard.models.families.deepseek_v3 import DeepseekV3Spec
from polyshard.models.families.ernie4_5 import Ernie4_5Spec
from polyshard.models.families.ernie4_5_moe import Ernie4_5MoeSpec
from polyshard.models.families.gemma2 import Gemma2Spec
from polyshard.models.families.gemma3 import Gemma3TextSpec
from polyshard.models.families.gpt2 import GPT2Spec
from polyshard.models.families.granite import GraniteSpec
from polyshard.models.families.granitemoe import GraniteMoeSpec
from polyshard.models.families.llama import LlamaSpec
from polyshard.models.families.mistral import MistralSpec
from polyshard.models.families.mixtral import MixtralSpec
from polyshard.models.families.olmo2 import Olmo2Spec
from polyshard.models.families.phi3 import Phi3Spec
from polyshard.models.families.qwen2 import Qwen2Spec
from polyshard.models.families.qwen3 import Qwen3Spec
from polyshard.models.families.qwen3_moe import Qwen3MoeSpec
from polyshard.models.families.smollm3 import SmolLM3Spec
from polyshard.training.evaluation import evaluate
from polyshard.training.loop import StopTraining
from polyshard.training.start import train
from polyshard.weights.checkpoints.saving import save
from polyshard.weights.export.folder import export
from polyshard.weights.loading import load, load_tokenizer

# fmt: off
__all__ = [  # noqa: RUF022
    "init", "build", "load", "save", "load_tokenizer", "generate", "add_lora",
    "train", "StopTraining", "evaluate", "export",
    "GPT2Spec", "LlamaSpec", "Seq2SeqSpec", "T5Spec", "Ernie4_5Spec", "Gemma2Spec",
    "Gemma3TextSpec", "GraniteSpec", "MistralSpec", "Olmo2Spec", "Phi3Spec", "Qwen2Spec",
    "Qwen3Spec", "SmolLM3Spec",
    "DeepseekV3Spec", "Ernie4_5MoeSpec", "GraniteMoeSpec", "MixtralSpec", "Qwen3MoeSpec",
    "forward_backward", "clip_grad_norm", "gather_state_dict", "load_state_dict",
    "ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding", "ParallelCrossEntropy",
    "shard", "patch", "unpatch",
]
# fmt: on
