"""Quantizing and decoding each format in PyTorch: what the kernels are tested against."""
