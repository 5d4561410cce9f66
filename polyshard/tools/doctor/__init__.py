"""Finding out which backends and kernels work on this machine."""
