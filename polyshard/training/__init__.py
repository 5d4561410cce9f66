"""Training a model, from a run's config to its checkpoints."""
