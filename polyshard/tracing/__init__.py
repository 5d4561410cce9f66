"""A model as a native module that a framework can trace into a graph."""
