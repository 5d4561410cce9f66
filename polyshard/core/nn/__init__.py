"""Layers that are written once, and the micro-batch that they work on."""
