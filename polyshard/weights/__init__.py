"""A model on disk: reading it from any source, saving it and exporting it."""
