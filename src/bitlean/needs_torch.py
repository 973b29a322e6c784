"""The public modules that stand on torch import this first, so that its absence names the extra."""

from bitlean.errors import require_extra

require_extra("torch", "this part of bitlean", "torch")
