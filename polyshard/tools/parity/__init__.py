"""One config on several targets, compared layer by layer."""
