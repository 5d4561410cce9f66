"""The built-in models. A line here registers one, and exports its spec from `polyshard`."""

from polyshard.models.encoder_decoder.seq2seq import Seq2SeqSpec as Seq2SeqSpec
from polyshard.models.encoder_decoder.t5 import T5Spec as T5Spec
from polyshard.models.families.deepseek_v3 import DeepseekV3Spec as DeepseekV3Spec
from polyshard.models.families.ernie4_5 import Ernie4_5Spec as Ernie4_5Spec
from polyshard.models.families.ernie4_5_moe import Ernie4_5MoeSpec as Ernie4_5MoeSpec
from polyshard.models.families.gemma2 import Gemma2Spec as Gemma2Spec
from polyshard.models.families.gemma3 import Gemma3TextSpec as Gemma3TextSpec
from polyshard.models.families.gpt2 import GPT2Spec as GPT2Spec
from polyshard.models.families.gpt_oss import GptOssSpec as GptOssSpec
from polyshard.models.families.granite import GraniteSpec as GraniteSpec
from polyshard.models.families.granitemoe import GraniteMoeSpec as GraniteMoeSpec
from polyshard.models.families.llama import LlamaSpec as LlamaSpec
from polyshard.models.families.mistral import MinistralSpec as MinistralSpec
from polyshard.models.families.mistral import MistralSpec as MistralSpec
from polyshard.models.families.mixtral import MixtralSpec as MixtralSpec
from polyshard.models.families.olmo2 import Olmo2Spec as Olmo2Spec
from polyshard.models.families.phi3 import Phi3Spec as Phi3Spec
from polyshard.models.families.qwen2 import Qwen2Spec as Qwen2Spec
from polyshard.models.families.qwen3 import Qwen3Spec as Qwen3Spec
from polyshard.models.families.qwen3_5 import Qwen3_5TextSpec as Qwen3_5TextSpec
from polyshard.models.families.qwen3_5_moe import Qwen3_5MoeTextSpec as Qwen3_5MoeTextSpec
from polyshard.models.families.qwen3_moe import Qwen3MoeSpec as Qwen3MoeSpec
from polyshard.models.families.qwen3_next import Qwen3NextSpec as Qwen3NextSpec
from polyshard.models.families.smollm3 import SmolLM3Spec as SmolLM3Spec
