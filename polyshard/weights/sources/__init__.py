"""What every stored model has in common: named tensors that are read a slice at a time."""
