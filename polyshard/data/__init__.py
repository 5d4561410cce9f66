"""From the files that people have to samples: rows, documents, cached tokens, and their order."""
