"""The way in which Hugging Face's files spell a model, kept apart from what it computes."""
