"""Low-precision training and inference, on native kernels and on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bitlean import functional, interop, lora, nn, optim
    from bitlean.convert import dequantize, load, quantize, save, summary
    from bitlean.integrations.fusing import fuse
    from bitlean.tensorlist import TensorList
    from bitlean.training import evaluate, finetune

__version__ = "0.2.0"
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

# All of these need torch, which takes seconds to import, so each is imported at its first use.
_HOMES = {
    **dict.fromkeys(["dequantize", "load", "quantize", "save", "summary"], "convert"),
    **dict.fromkeys(["evaluate", "finetune"], "training"),
    "fuse": "integrations.fusing",
    "TensorList": "tensorlist",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'bitlean' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"bitlean.{name}")
    globals()[name] = getattr(import_module(f"bitlean.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
