"""Model definitions. None knows a framework or has a variant for a layout."""

from polyshard.models.gpt import GPT2Spec
from polyshard.models.llama import LlamaSpec
from polyshard.models.spec import Spec

__all__ = ["SPECS", "GPT2Spec", "LlamaSpec", "Spec"]

SPECS: dict[str, type[Spec]] = {spec.model_type: spec for spec in (GPT2Spec, LlamaSpec)}
