"""How Hugging Face's files spell a model, which is apart from what the model computes."""
