"""Samplers, which draw episodes as indices into a dataset's listing."""
