"""A micro-batch: its samples, its tokens, and the step that it belongs to."""
