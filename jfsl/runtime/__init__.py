"""Devices, compiling and clusters, and the kernels that differ from one device to another."""
