"""LoRA: its settings, the layers that it targets, and the conversion that adds its factors."""
