"""What a run writes down: its folder, its metrics and its start-up summary."""
