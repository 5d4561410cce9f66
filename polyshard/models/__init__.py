"""Model definitions. None knows a framework or has a variant for a layout."""

from polyshard.core.errors import InputError
from polyshard.core.registry import Plugins, discover
from polyshard.models.encoder_decoder.seq2seq import Seq2SeqSpec
from polyshard.models.encoder_decoder.t5 import T5Spec
from polyshard.models.gpt import GPT2Spec
from polyshard.models.llama import LlamaSpec
from polyshard.models.spec import Spec

__all__ = ["GPT2Spec", "LlamaSpec", "Seq2SeqSpec", "Spec", "T5Spec"]

SPECS: dict[str, type[Spec]] = {
    spec.model_type: spec for spec in (GPT2Spec, LlamaSpec, Seq2SeqSpec, T5Spec)
}


def find_plugins() -> Plugins:
    plugins = discover()
    for name, spec in list(plugins.models.items()):
        if name in SPECS or not (isinstance(spec, type) and issubclass(spec, Spec)):
            del plugins.models[name]
            plugins.broken[name] = "a plugin's model must be a Spec, with a model_type of its own"
    return plugins


def find_model(model_type: object, where: str = "") -> type[Spec]:
    """A built-in model, or else a plugin's."""
    if model_type in list(SPECS):
        return SPECS[str(model_type)]
    plugins = find_plugins()
    if model_type not in list(plugins.models):
        error = plugins.unknown("unsupported model type", model_type, SPECS | plugins.models)
        raise InputError(f"{where}: {error}") if where else error
    spec: type[Spec] = plugins.models[str(model_type)]
    return spec
