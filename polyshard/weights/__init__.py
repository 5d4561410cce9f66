"""A model on disk: its weights and its tokenizer."""
