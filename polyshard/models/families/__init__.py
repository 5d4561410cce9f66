"""One file for each family, with its defaults and its differences from `decoder.py`.

GPT-2 lists its own blocks. A family uses only names that a plugin could import.
"""
