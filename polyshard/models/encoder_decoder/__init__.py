"""Encoder-decoders: T5, the classic Transformer and the Perceiver."""

from polyshard.models.encoder_decoder.perceiver import PerceiverSpec
from polyshard.models.encoder_decoder.seq2seq import Seq2SeqSpec
from polyshard.models.encoder_decoder.t5 import T5Spec

__all__ = ["PerceiverSpec", "Seq2SeqSpec", "T5Spec"]
