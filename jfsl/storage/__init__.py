"""Paths, atomic files, stores of rows, and the versioned formats."""
