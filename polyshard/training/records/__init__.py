"""The records of a run: its folder, its metrics and its start-up summary."""
