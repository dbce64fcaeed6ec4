"""Finds and reads weights that were trained in PyTorch."""
