"""Low-precision training and inference on PyTorch."""

from importlib.metadata import version as _version

from bitlean import functional, nn, optim

__version__ = _version("bitlean")
__all__ = ["functional", "nn", "optim"]
