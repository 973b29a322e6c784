"""Weights as bitsandbytes saves them, taken over with the same values."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bitlean.formats.layouts import GROUP, NIBBLE_NEST, WEIGHT_RUN_NORM, tiles_of
from bitlean.formats.stored_keys import BITSANDBYTES_STATES, read_record
from bitlean.numerics import int8_codes
from bitlean.numerics.int8_weights import Int8Format
from bitlean.numerics.nibble_weights import NibbleFormat
from bitlean.numerics.weight_format import Parts, WeightFormat


def read_json(tensor: Tensor) -> dict[str, Any]:
    return read_record(tensor.cpu().numpy() if tensor.dtype is torch.uint8 else None)


def read(tensors: Mapping[str, Tensor]) -> tuple[WeightFormat, Parts]:
    """`tensors` has `weight` and some of BITSANDBYTES_NAMES. The caller checks the parts."""
    try:
        for scheme, name in BITSANDBYTES_STATES.items():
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
    codes = torch.nn.functional.pad(codes, (0, -columns % GROUP))
    norms = [int8_codes.greatest_run_norms(codes[t].float()).max() for t in tiles_of(rows, columns)]
    run_norm = max(math.ceil(max(norms)), WEIGHT_RUN_NORM)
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
    if record["nested_blocksize"] != NIBBLE_NEST:
        raise ValueError(
            f"its scales are nested by {record['nested_blocksize']}, not by {NIBBLE_NEST}"
        )
    return format, parts | {
        "scales": tensors["weight.nested_absmax"].float(),
        "scale_codes": tensors["weight.absmax"],
        "scale_table": tensors["weight.nested_quant_map"].float(),
        "scale_offset": codes.new_tensor([float(record["nested_offset"])], dtype=torch.float32),
    }
