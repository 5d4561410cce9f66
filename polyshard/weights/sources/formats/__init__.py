"""The ways in which published checkpoints store quantised tensors."""
