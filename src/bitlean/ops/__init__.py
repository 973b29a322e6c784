"""The operations: each checks its input, and then picks a backend."""
