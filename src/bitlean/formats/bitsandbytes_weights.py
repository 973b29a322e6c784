"""Weights as bitsandbytes saves them, taken over with the same values."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bitlean.formats import int8_codes
from bitlean.formats.int8_weights import Int8Format
from bitlean.formats.nibble_weights import NEST, TABLES, NibbleFormat
from bitlean.formats.weight_format import Parts, WeightFormat, tiles_of

# The names of the tensors beside `weight`.
STATE_NAMES = {scheme: f"weight.quant_state.bitsandbytes__{scheme}" for scheme in TABLES}
NAMES = (
    *("SCB", "weight_format", *STATE_NAMES.values()),
    *("weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map"),
)

_MAX_RECORD_BYTES = 4096


def read_json(tensor: Tensor) -> dict[str, Any]:
    """Read a JSON object from a tensor of its bytes."""
    if tensor.dtype is torch.uint8 and tensor.ndim == 1 and len(tensor) <= _MAX_RECORD_BYTES:
        try:
            if isinstance(record := json.loads(bytes(tensor.tolist())), dict):
                return record
        except (ValueError, RecursionError):
            pass
    raise ValueError("its record is not the bytes of a JSON object")


def read(tensors: Mapping[str, Tensor]) -> tuple[WeightFormat, Parts]:
    """`tensors` has `weight` and some of NAMES. The caller checks the parts."""
    try:
        for scheme, name in STATE_NAMES.items():
            if name in tensors:
                return _read_4bit(scheme, read_json(tensors[name]), tensors)
        return _read_8bit(tensors)
    except KeyError as error:
        raise ValueError(f"it lacks bitsandbytes' {error.args[0]!r}") from None
    except TypeError as error:
        raise ValueError(f"its bitsandbytes record is damaged ({error})") from None


def _read_8bit(tensors: Mapping[str, Tensor]) -> tuple[WeightFormat, Parts]:
    codes, scales = tensors["weight"], tensors["SCB"].float() / 127
    if "weight_format" in tensors and tensors["weight_format"].any():
        raise ValueError("it is tiled for one kind of GPU: save it again with bitsandbytes 0.43+")
    if codes.dtype is not torch.int8 or codes.ndim != 2 or not codes.numel():
        raise ValueError(f"it should be a matrix of int8, not {tuple(codes.shape)} {codes.dtype}")
    rows, columns = codes.shape
    codes = torch.nn.functional.pad(codes, (0, -columns % int8_codes.GROUP))
    norms = [int8_codes.greatest_run_norms(codes[t].float()).max() for t in tiles_of(rows, columns)]
    run_norm = max(math.ceil(max(norms)), int8_codes.WEIGHT_RUN_NORM)
    format = Int8Format("int8", rows, columns, run_norm=run_norm)
    return format, {"codes": codes.flatten(), "scales": scales}


def _read_4bit(
    scheme: str, record: dict[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[WeightFormat, Parts]:
    sizes = [*record["shape"], record["blocksize"]]
    if len(sizes) != 3 or any(type(size) is not int for size in sizes):
        raise ValueError(f"its record, {record}, does not describe a matrix")
    nested = "nested_offset" in record
    format = NibbleFormat(scheme, sizes[0], sizes[1], block=sizes[2], nested=nested)

    codes = tensors["weight"].contiguous().view(-1).view(torch.uint8)
    if len(codes) != -(-format.rows * format.columns // 2):
        raise ValueError(f"its {len(codes)} bytes do not fit its shape, {record['shape']}")
    if missing := format.part_sizes()["codes"][1] - len(codes):
        codes = torch.nn.functional.pad(codes, (0, missing))
    parts = {"codes": codes, "table": tensors["weight.quant_map"].float()}
    if not nested:
        return format, parts | {"scales": tensors["weight.absmax"].float()}
    if record["nested_blocksize"] != NEST:
        raise ValueError(f"its scales are nested by {record['nested_blocksize']}, not by {NEST}")
    return format, parts | {
        "scales": tensors["weight.nested_absmax"].float(),
        "scale_codes": tensors["weight.absmax"],
        "scale_table": tensors["weight.nested_quant_map"].float(),
        "scale_offset": codes.new_tensor([float(record["nested_offset"])], dtype=torch.float32),
    }
