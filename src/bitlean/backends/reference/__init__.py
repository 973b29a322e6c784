"""Plain PyTorch: the specification of every kernel, and the backend of other devices."""
