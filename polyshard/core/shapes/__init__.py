"""A backend whose tensors are only shapes, for checking and planning without a framework."""
