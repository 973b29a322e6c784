"""A batch of tensors of different shapes."""

from bitlean.tensorlist.container import TensorList

__all__ = ["TensorList"]
