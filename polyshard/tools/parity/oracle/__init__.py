"""The oracle: transformers' own models, trained in plain PyTorch by code that is not our trainer's.

It runs the target `transformers` of `polyshard parity`, and the tests compare our runs with it.
Its modules import PyTorch, so they are imported only where they are about to run.
"""
