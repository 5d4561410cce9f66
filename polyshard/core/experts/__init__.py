"""Mixtures of experts: routing, balancing, expert parallelism and the experts themselves."""
