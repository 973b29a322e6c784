"""Exact exchange of arrays between NumPy, PyTorch and Paddle, bfloat16 and fp8 included."""

import bitlean.needs_torch  # noqa: F401  # isort: skip

from bitlean.interop.convert import to_numpy, to_paddle, to_torch
from bitlean.interop.paddle_patch import patch_paddle

__all__ = ["patch_paddle", "to_numpy", "to_paddle", "to_torch"]
