"""Reading Hugging Face's model folders."""
