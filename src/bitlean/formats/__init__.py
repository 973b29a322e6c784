"""Number formats: their layout, size, encoding and decoding, in plain PyTorch."""
