"""The families of `decoder.py`. Each file has a family's defaults, and what it does differently."""
