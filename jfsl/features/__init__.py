"""Batched extraction, and the cache that lets each image be embedded once."""
