"""Encoder-decoders: T5, the classic Transformer and the Perceiver."""
