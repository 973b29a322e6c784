"""Weights that other libraries have quantized: GPTQ, AWQ, compressed-tensors and FP8.

Integers whose groups fit GGUF's become those types, with the same values. All else is read as the
floats that it stands for.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.gguf.blocks import from_codes
from bitlean.checkpoints.tensors import LazyTensor, Tensors
from bitlean.errors import blaming
from bitlean.formats.floats import Array
from bitlean.formats.layouts import GROUP, GROUP_TYPES
from bitlean.formats.quantized import Weight
from bitlean.models.config import Config

METHODS = ("gptq", "awq", "compressed-tensors", "fp8")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each of a word's outputs


class _Integers(NamedTuple):
    """A weight is (code - zero) * scale, with the zero and the scale of its column's group."""

    codes: Callable[[], Array]  # [rows, columns]
    zeros: Array  # [rows, groups]
    scales: Array
    groups: Array  # of each column
    bits: int


def decoded(tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    """With each quantized layer as one "weight". `settings` are the quantization_config."""
    config, found = Config(settings), dict(tensors)
    if config.get("quant_method") == "compressed-tensors":
        config.require(
            "format",
            "pack-quantized",
            "int-quantized",
            "float-quantized",
            "naive-quantized",
            "dense",
        )
        config.require("transform_config", {})
        Config(config.get("sparsity_config", {})).require("format", "dense")
    for key, tensor in tensors.items():
        module, _, part = key.rpartition(".")
        with blaming(tensor.file.path, key):
            if part == "qweight":
                read = _awq if config.get("quant_method") == "awq" else _gptq
                found[f"{module}.weight"] = _lazy(tensor, partial(read, tensors, module, config))
            elif part == "weight_packed":
                found[f"{module}.weight"] = _lazy(tensor, partial(_packed, tensors, module))
            elif scales := tensors.get(f"{key}_scale_inv") or tensors.get(f"{key}_scale"):
                zeros, block = tensors.get(f"{key}_zero_point"), _block_of(config)
                scaled = partial(_scaled, key, tensor, scales, zeros, block)
                found[key] = tensor._replace(read=scaled, kind="float32")
    return found


def _array(tensors: Tensors, key: str) -> Array:
    if key not in tensors:
        raise ValueError(f"{key} is missing")
    return as_array(tensors[key].read())


def _fields(words: Array, bits: int) -> Array:
    """Each word's fields along the last axis, the lowest first."""
    if words.dtype != np.int32 or words.ndim != 2:
        raise ValueError(f"it is packed as {words.shape} of {words.dtype}, and not as int32")
    octets = np.ascontiguousarray(words).view(np.uint8)
    fields = octets[:, :, None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    return np.asarray(fields).reshape(len(words), -1)


def _even_groups(columns: int, count: int) -> Array:
    if not count or columns % count:
        raise ValueError(f"its {columns} columns do not make {count} groups")
    return np.arange(columns) // (columns // count)


def _gptq(tensors: Tensors, module: str, config: Config) -> _Integers:
    config.require("bits", 4, 8, 2)
    config.require("checkpoint_format", "gptq", "gptq_v2")
    scales, words = _array(tensors, f"{module}.scales").T, tensors[f"{module}.qweight"]
    groups = _array(tensors, f"{module}.g_idx") if f"{module}.g_idx" in tensors else None
    bits = config.get("bits", 4)
    if groups is None:
        groups = _even_groups(words.shape[0] * 32 // bits, scales.shape[1])
    else:  # a model may have layers of several widths
        bits = words.shape[0] * 32 // len(groups)
        Config({"bits": bits}).require("bits", 4, 8, 2)
    zeros = _fields(_array(tensors, f"{module}.qzeros"), bits).T.astype(np.int16)
    if config.get("checkpoint_format", "gptq") == "gptq":  # which stores each less one
        zeros += 1
    return _Integers(lambda: _fields(as_array(words.read()).T, bits), zeros, scales, groups, bits)


def _awq(tensors: Tensors, module: str, config: Config) -> _Integers:
    config.require("bits", 4)
    Config({"version": str(config.get("version", "gemm")).lower()}).require("version", "gemm")

    def unpacked(name: str) -> Array:
        fields = _fields(_array(tensors, f"{module}.{name}"), 4)
        return fields.reshape(len(fields), -1, 8)[:, :, _AWQ_ORDER].reshape(len(fields), -1).T

    scales = _array(tensors, f"{module}.scales").T
    groups = _even_groups(tensors[f"{module}.qweight"].shape[0], scales.shape[1])
    return _Integers(partial(unpacked, "qweight"), unpacked("qzeros"), scales, groups, 4)


def _packed(tensors: Tensors, module: str) -> _Integers:
    rows, columns = _array(tensors, f"{module}.weight_shape").tolist()
    words, scales = tensors[f"{module}.weight_packed"], _array(tensors, f"{module}.weight_scale")
    bits = 4 if words.shape[-1] == -(-columns // 8) else 8
    if words.shape != (rows, -(-columns * bits // 32)) or scales.ndim != 2:
        raise NotImplementedError("of packed weights, only integers of 4 and 8 bits are read")
    zeros = np.full(scales.shape, 2 ** (bits - 1))
    if f"{module}.weight_zero_point" in tensors:
        zeros = _fields(_array(tensors, f"{module}.weight_zero_point").T, bits).T[:rows]
    groups = _even_groups(columns, scales.shape[1])
    if f"{module}.weight_g_idx" in tensors:
        groups = _array(tensors, f"{module}.weight_g_idx")
    return _Integers(
        lambda: _fields(as_array(words.read()), bits)[:, :columns], zeros, scales, groups, bits
    )


def _lazy(like: LazyTensor, describe: Callable[[], _Integers]) -> LazyTensor:
    """The small parts are read twice, so that a model's are not all held."""
    integers = describe()
    shape, scheme = (len(integers.scales), len(integers.groups)), _scheme_for(integers)

    def read() -> Weight:
        with blaming(like.file.path):
            read_codes, zeros, scales, groups, _ = describe()
            if (codes := read_codes()).shape != shape:
                raise ValueError(f"a weight of {shape} has codes of {codes.shape}")
            if not scheme:
                return (codes - zeros.astype(np.float32)[:, groups]) * scales.astype(np.float32)[
                    :, groups
                ]
            offsets = (zeros.astype(np.int16) + GROUP_TYPES[scheme].least).astype(np.uint8)
            own = groups[::GROUP]
            moved = codes.reshape(shape[0], -1, GROUP) - offsets[:, own, None]
            matrix = from_codes(scheme, moved.reshape(shape), scales.astype(np.float16)[:, own])
            matrix.check()
        return matrix

    return LazyTensor(read, shape, scheme or "float32", like.file, is_quantized=bool(scheme))


def _scheme_for(integers: _Integers) -> str | None:
    """The smallest of GGUF's types that holds the same values, if there is one."""
    _, zeros, scales, groups, bits = integers
    if zeros.shape != scales.shape or not 0 <= groups.min() <= groups.max() < scales.shape[1]:
        raise ValueError("its zeros, scales and groups do not fit together")
    if len(groups) % GROUP or (groups != groups[::GROUP].repeat(GROUP)).any():
        return None
    # A bfloat16 under 2^-17 has bits that float16 lacks, and which no logit shows.
    with np.errstate(over="ignore"):
        if not np.allclose(scales.astype(np.float16), scales.astype(np.float32), 0, 2**-25):
            return None
    least, most = -int(zeros.max()), 2**bits - 1 - int(zeros.min())
    fitting = (
        s
        for s in ("q4_0", "q5_0", "q8_0")
        if GROUP_TYPES[s].least <= least and most < -GROUP_TYPES[s].least
    )
    return next(fitting, None)


def _block_of(config: Config) -> list[int] | None:
    """The rows and columns that share a scale, if the config says. Those at an edge are fewer."""
    groups = (Config(group) for group in config.get("config_groups", {}).values())
    blocks = (group.get("weights", {}).get("block_structure") for group in groups)
    block: list[int] | None = config.get("weight_block_size") or next(filter(None, blocks), None)
    return block


def _scaled(
    key: str,
    codes: LazyTensor,
    scales: LazyTensor,
    zeros: LazyTensor | None,
    block: list[int] | None,
) -> Array:
    """8-bit floats or integers, with a scale for the whole, for each row, or for each tile."""

    def spread(tensor: LazyTensor) -> Array:
        values = np.atleast_2d(as_array(tensor.read()).astype(np.float32))
        if len(tensor.shape) == 1:
            values = values.T
        for axis, tile in zip((-2, -1), block or (0, 0), strict=True):
            size, count = codes.shape[axis], values.shape[axis]
            if count not in (1, size):
                if not (tile and count == -(-size // tile)):
                    tile = len(_even_groups(size, count)) // count
                values = values.take(np.arange(size) // tile, axis)
        return values

    with blaming(codes.file.path, key):
        floats = as_array(codes.read()).astype(np.float32)
        if zeros:
            floats -= spread(zeros)
        floats *= spread(scales)
    return floats
