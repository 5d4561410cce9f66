"""What works on runs and models without training them."""
