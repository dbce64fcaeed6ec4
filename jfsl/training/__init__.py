"""One training loop, for every method that has weights of its own."""
