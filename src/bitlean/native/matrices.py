"""Describing, quantizing and decoding whole matrices in NumPy arrays."""

from collections.abc import Mapping

import numpy as np

from bitlean.formats.floats import Array, Floats
from bitlean.formats.layouts import GroupedLayout, Int8Layout, Layout, NibbleLayout
from bitlean.formats.quantized import Quantized
from bitlean.native import abi
from bitlean.native.library import Kernels

QUANTIZED_NATIVELY = ("int8", "int8-weight", "int4", "q4_0", "q8_0", "q6_k")


def describe(layout: Layout, parts: Mapping[str, int], first_row: int, rows: int) -> abi.Weight:
    """Some rows of a matrix, whose parts lie at these addresses."""
    run_norm = layout.run_norm if isinstance(layout, Int8Layout) else 0
    block_shift = layout.block.bit_length() - 1 if isinstance(layout, NibbleLayout) else 0
    groups = layout.group_type if isinstance(layout, GroupedLayout) else ()
    return abi.Weight(
        abi.KINDS[layout.scheme], first_row, rows, layout.rows, layout.columns,
        layout.rotation, layout.signs, run_norm, block_shift, layout.float_count,
        **parts, groups=abi.Groups(*groups),
    )  # fmt: skip


def addresses_of(parts: Mapping[str, Array]) -> dict[str, int]:
    return {name: part.ctypes.data for name, part in parts.items()}


def rows_of(array: Array) -> abi.Rows:
    """Of a contiguous matrix of floats."""
    return abi.Rows(array.ctypes.data, abi.DTYPES[array.dtype.name], len(array))


def quantize(
    kernels: Kernels, threads: int | None, layout: Layout, weight: Array, importance: Floats | None
) -> Quantized:
    assert weight.shape == (layout.rows, layout.columns)
    matrix = Quantized.zeros(layout)
    weight = np.ascontiguousarray(weight, None if weight.dtype.name in abi.DTYPES else np.float32)
    target = describe(layout, addresses_of(matrix.parts), 0, layout.rows)
    runtime = kernels.runtime(threads)
    assert importance is None or importance.shape == (layout.columns + layout.padding,)
    factors = None if importance is None else importance.ctypes.data
    abi.check_status(kernels.functions.bitlean_quantize(runtime, rows_of(weight), target, factors))
    return matrix


def dequantize(kernels: Kernels, threads: int | None, matrix: Quantized) -> Floats:
    floats, runtime = np.empty(matrix.shape, np.float32), kernels.runtime(threads)
    source = describe(matrix.layout, addresses_of(matrix.parts), 0, len(floats))
    abi.check_status(kernels.functions.bitlean_dequantize(runtime, source, floats.ctypes.data))
    return floats
