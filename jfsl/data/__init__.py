"""Datasets as sorted listings, their readers, image decoding and episode sampling."""
