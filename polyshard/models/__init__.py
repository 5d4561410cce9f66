"""Model definitions. None knows a framework or has a variant for a layout."""

from polyshard.models.gpt import GPT2Spec
from polyshard.models.halves import EncoderDecoderSpec
from polyshard.models.llama import LlamaSpec
from polyshard.models.perceiver import PerceiverSpec
from polyshard.models.seq2seq import Seq2SeqSpec
from polyshard.models.spec import Spec
from polyshard.models.t5 import T5Spec

__all__ = ["SPECS", "EncoderDecoderSpec", "GPT2Spec", "LlamaSpec", "Seq2SeqSpec", "Spec", "T5Spec"]

SPECS: dict[str, type[Spec]] = {
    spec.model_type: spec for spec in (GPT2Spec, LlamaSpec, Seq2SeqSpec, T5Spec)
}
ENCODERS: dict[str, type[EncoderDecoderSpec]] = {
    spec.model_type: spec for spec in (PerceiverSpec, Seq2SeqSpec, T5Spec)
}
