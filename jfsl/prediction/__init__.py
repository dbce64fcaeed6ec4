"""Fits one support set, reviews it, saves it and labels new images."""
