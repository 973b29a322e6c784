"""Low-precision training and inference on PyTorch."""

from importlib.metadata import version as _version

from bitlean import functional, interop, lora, nn, optim
from bitlean.convert import dequantize, load, quantize, save, summary
from bitlean.integrations.fusing import fuse
from bitlean.tensorlist import TensorList
from bitlean.training import evaluate, finetune

__version__ = _version("bitlean")
__all__ = [
    "TensorList",
    "dequantize",
    "evaluate",
    "finetune",
    "functional",
    "fuse",
    "interop",
    "load",
    "lora",
    "nn",
    "optim",
    "quantize",
    "save",
    "summary",
]
