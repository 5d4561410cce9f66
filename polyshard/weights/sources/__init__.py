"""The interface of every stored model: named tensors that are read a slice at a time."""
