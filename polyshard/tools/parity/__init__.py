"""`polyshard parity`: running one config on several targets, and comparing them layer by layer."""
