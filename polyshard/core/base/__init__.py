"""What the contract's defaults are made of: plain kernels, addressed randomness, devices."""
