"""A batch of tensors of different shapes."""

import bitlean.needs_torch  # noqa: F401  # isort: skip

from bitlean.tensorlist.container import TensorList

__all__ = ["TensorList"]
