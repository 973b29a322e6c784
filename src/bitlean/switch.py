"""`Linear`, `Embedding`, `Adam` and `AdamW`: bitlean's or torch's, by environment variables.

The variables are read once, on import. Each choice is also a constant of this module, named as its
variable without the prefix BITSANDBYTES_.
"""

import bitlean.needs_torch  # noqa: F401  # isort: skip

import os
import warnings

import torch

from bitlean import nn, optim
from bitlean.native.library import select_kernels

__all__ = [
    "OVERRIDE_ADAM",
    "OVERRIDE_ADAMW",
    "OVERRIDE_EMBEDDING",
    "OVERRIDE_LINEAR",
    "USE_STABLE_EMBEDDING",
    "Adam",
    "AdamW",
    "Embedding",
    "Linear",
]

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_kernels = select_kernels()


def _choice(name: str, default: bool) -> bool:
    variable = f"BITSANDBYTES_{name}"
    value = os.environ.get(variable, str(default))
    if value.lower() not in _TRUE + _FALSE:
        raise ValueError(
            f"{variable} is {value!r}: set it to {'/'.join(_TRUE)} or {'/'.join(_FALSE)}"
        )
    return value.lower() in _TRUE and not _kernels.failed


OVERRIDE_LINEAR = _choice("OVERRIDE_LINEAR", False)
OVERRIDE_EMBEDDING = _choice("OVERRIDE_EMBEDDING", True)
OVERRIDE_ADAM = _choice("OVERRIDE_ADAM", True)
OVERRIDE_ADAMW = _choice("OVERRIDE_ADAMW", True)
USE_STABLE_EMBEDDING = _choice("USE_STABLE_EMBEDDING", False)

if _kernels.failed:
    warnings.warn(f"bitlean.switch gives torch's classes: {_kernels.reason}", stacklevel=2)

_our_embedding = nn.StableEmbedding if USE_STABLE_EMBEDDING else nn.Embedding

Linear = nn.Linear8bitLt if OVERRIDE_LINEAR else torch.nn.Linear
Embedding = _our_embedding if OVERRIDE_EMBEDDING else torch.nn.Embedding
Adam = optim.Adam8bit if OVERRIDE_ADAM else torch.optim.Adam
AdamW = optim.AdamW8bit if OVERRIDE_ADAMW else torch.optim.AdamW
