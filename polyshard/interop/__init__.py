"""Working with a user's own training loop, native modules and transformers models."""
