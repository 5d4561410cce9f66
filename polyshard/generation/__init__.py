"""Decoding with a KV cache, and sampling."""
