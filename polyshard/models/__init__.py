"""Model definitions. None knows a framework or has a variant for a layout."""

from polyshard.console import warn_once
from polyshard.core.errors import InputError
from polyshard.core.registry import Plugins, discover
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
from polyshard.models.families.mistral import MinistralSpec, MistralSpec
from polyshard.models.families.mixtral import MixtralSpec
from polyshard.models.families.olmo2 import Olmo2Spec
from polyshard.models.families.phi3 import Phi3Spec
from polyshard.models.families.qwen2 import Qwen2Spec
from polyshard.models.families.qwen3 import Qwen3Spec
from polyshard.models.families.qwen3_moe import Qwen3MoeSpec
from polyshard.models.families.smollm3 import SmolLM3Spec
from polyshard.models.spec import Spec

__all__ = ["Spec"]

# No plugin has ever been able to take these types. It may take any other, since it may be older
# than our model of that type, and its users' checkpoints hold its own fields.
_RESERVED = GPT2Spec, LlamaSpec, Seq2SeqSpec, T5Spec
SPECS: dict[str, type[Spec]] = {
    spec.model_type: spec
    for spec in (
        *_RESERVED,
        *(Ernie4_5Spec, Gemma2Spec, Gemma3TextSpec, GraniteSpec, MinistralSpec, MistralSpec),
        *(Olmo2Spec, Phi3Spec, Qwen2Spec, Qwen3Spec, SmolLM3Spec),
        *(DeepseekV3Spec, Ernie4_5MoeSpec, GraniteMoeSpec, MixtralSpec, Qwen3MoeSpec),
    )
}


def find_plugins() -> Plugins:
    plugins = discover()
    for name, spec in list(plugins.models.items()):
        if SPECS.get(name) in _RESERVED or not (isinstance(spec, type) and issubclass(spec, Spec)):
            del plugins.models[name]
            plugins.broken[name] = "a plugin's model must be a Spec, with a model_type of its own"
    return plugins


def find_model(model_type: object, where: str = "") -> type[Spec]:
    """A plugin's model, or else a built-in one."""
    if model_type in [spec.model_type for spec in _RESERVED]:
        return SPECS[str(model_type)]
    plugins = find_plugins()
    known: dict[str, type[Spec]] = SPECS | plugins.models
    if model_type not in list(known):
        error = plugins.unknown("unsupported model type", model_type, known, lists_all=True)
        raise InputError(f"{where}: {error}") if where else error
    if model_type in SPECS and model_type in plugins.models:
        warn_once(f"a plugin provides {model_type!r}; uninstall it to use Polyshard's own")
    return known[str(model_type)]
