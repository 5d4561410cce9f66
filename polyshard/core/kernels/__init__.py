"""The kernels that a backend may replace by faster ones, each with its plain form and its check."""
