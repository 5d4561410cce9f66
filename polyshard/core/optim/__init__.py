"""Optimizers, which turn a step's gradients into new weights."""
