"""Implementations of the operations: `reference` is the specification, `cpu` the native kernels."""
