"""Rounding a float matrix to a scheme, as a model loads."""

from dataclasses import replace

from bitlean.formats.floats import Array, Floats, is_finite
from bitlean.formats.layouts import GROUP_TYPES, GroupedLayout, Layout
from bitlean.formats.quantized import Quantized
from bitlean.formats.schemes import layout_for
from bitlean.native import matrices
from bitlean.native.library import kernels_in_use
from bitlean.torch_edge import torch_side


def table_scheme(scheme: str, hidden: int) -> str:
    """That of a language model's head, whose errors go straight into the logits."""
    return "q6_k" if scheme in ("int4", "nf4", "fp4", "q4_0") and hidden % 256 == 0 else "q8_0"


def _layout(scheme: str, rows: int, columns: int, block: int | None) -> Layout:
    if scheme in GROUP_TYPES:
        return GroupedLayout(scheme, rows, columns)
    layout = layout_for(scheme, rows, columns)
    if block:
        return replace(layout, block=block)  # type: ignore[call-arg]
    return replace(layout, signs=scheme == "int8")


def quantized(
    weight: Array,
    scheme: str,
    threads: int | None = None,
    block: int | None = None,
    importance: Floats | None = None,
) -> Quantized:
    """`block` is that of nf4, if not the usual. `importance` is one of `importances`, for int4."""
    layout, kernels = _layout(scheme, len(weight), weight.shape[1], block), kernels_in_use()
    if kernels.library and scheme in matrices.QUANTIZED_NATIVELY:
        matrix = matrices.quantize(kernels, threads, layout, weight, importance)
    else:
        work = f"rounding to {scheme}" if kernels.library else f"since {kernels.reason}, the engine"
        matrix = torch_side(work).quantize(layout, weight, importance)
    if scheme in GROUP_TYPES and not is_finite(matrix.parts["scales"]):
        raise ValueError(
            f"{scheme} has float16 scales, which cannot hold a weight of "
            f"{float(abs(weight).max()):.3g}: choose another scheme, such as nf4"
        )
    return matrix
