"""LoRA and QLoRA, on PEFT. PEFT is imported only when a function here needs it."""

import bitlean.needs_torch  # noqa: F401  # isort: skip

from bitlean.convert.int8_matmuls import use_int8_matmuls
from bitlean.lora.merging import merge
from bitlean.lora.targets import get_loraconfig

__all__ = ["get_loraconfig", "merge", "use_int8_matmuls"]
