"""Comparing two native modules, of any two frameworks, layer by layer."""
