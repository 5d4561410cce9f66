"""A built model as its user calls it, with padded native tensors."""
