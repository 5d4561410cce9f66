"""Which backends and kernels work on this machine."""
