"""From a step's gradients to new weights."""
