"""Polyshard's own checkpoints, which belong to no framework and no layout."""
