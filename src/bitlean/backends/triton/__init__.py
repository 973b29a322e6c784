"""Kernels for CUDA devices. Only backends/gpu.py imports them, on first use."""
