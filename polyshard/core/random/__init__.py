"""Counter-based randomness: hashes of an address, and the dropout masks that are made from them."""
