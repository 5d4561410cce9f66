"""Gemma 4's text model. `spec.py` puts it together from the other files."""
