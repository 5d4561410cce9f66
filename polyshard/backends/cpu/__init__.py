"""Decoding on a CPU with C kernels, which every backend runs on its own tensors' memory."""
