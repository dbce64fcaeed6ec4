"""Frozen networks in Flax NNX, their weights, and the table of extractors."""
