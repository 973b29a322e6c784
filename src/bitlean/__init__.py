"""Low-precision training and inference on PyTorch."""

from importlib.metadata import version as _version

from bitlean import functional, interop, nn, optim
from bitlean.tensorlist import TensorList

__version__ = _version("bitlean")
__all__ = ["TensorList", "functional", "interop", "nn", "optim"]
