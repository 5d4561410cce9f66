"""The answers that a model writes during its own training, and their rewards."""
