"""Quantizing whole models, and their checkpoints."""

import bitlean.needs_torch  # noqa: F401  # isort: skip

from bitlean.convert.checkpoints import load, save
from bitlean.convert.quantization import dequantize, quantize
from bitlean.convert.report import summary

__all__ = ["dequantize", "load", "quantize", "save", "summary"]
