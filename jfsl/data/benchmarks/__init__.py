"""The datasets that have names: their downloads, layouts and splits."""
