"""Checks, before a run starts, that its model can learn to emit the data's targets."""
