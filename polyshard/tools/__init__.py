"""Tools that work on runs and models without training them."""
