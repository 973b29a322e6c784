"""The keys under which a checkpoint holds the parts of a quantized weight.

The codes take the weight's own key. They are flat, so a model without bitlean refuses them. Each
other part has that key, an underscore and its name, and `_layout` is the bytes of a JSON record.
"""

import json
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitlean.formats.layouts import PARTS

SUFFIXES = ("_layout", "_error", *(f"_{part}" for part in PARTS if part != "codes"))
# What bitsandbytes has beside `weight`.
BITSANDBYTES_STATES = {name: f"weight.quant_state.bitsandbytes__{name}" for name in ("nf4", "fp4")}
BITSANDBYTES_NAMES = (
    *("SCB", "weight_format", *BITSANDBYTES_STATES.values()),
    *("weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map"),
)
_MAX_RECORD_BYTES = 4096


def quantized_keys(keys: Any) -> list[str]:
    """The weights among the keys of a state_dict that bitlean or bitsandbytes has quantized."""
    keys, found = set(keys), set()
    for key in keys:
        if key.endswith("weight_layout"):
            found.add(key.removesuffix("_layout"))
        for mark in ("SCB", *BITSANDBYTES_STATES.values()):
            if key == mark or key.endswith(f".{mark}"):
                found.add(key.removesuffix(mark) + "weight")
    return sorted(found)


def companions(key: str) -> list[str]:
    """The keys that can belong to the quantized weight under `key`."""
    keys = [key + suffix for suffix in SUFFIXES]
    if key.rpartition(".")[2] == "weight":
        keys += [key.removesuffix("weight") + name for name in BITSANDBYTES_NAMES]
    return keys


def read_record(data: NDArray[Any] | None) -> dict[str, Any]:
    """Read a JSON object from an array of its bytes."""
    is_bytes = data is not None and data.dtype == np.uint8 and data.ndim == 1
    if data is not None and is_bytes and len(data) <= _MAX_RECORD_BYTES:
        with suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(data.tobytes()), dict):
                return record
    raise ValueError("its record is not the bytes of a JSON object")
