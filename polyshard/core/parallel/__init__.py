"""The grid of ranks, where each parameter sits on it, and the collectives between them."""
