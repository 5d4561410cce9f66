"""The data pipeline: files become rows, documents, cached tokens, and samples in an order."""
