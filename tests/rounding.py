"""What rounding inputs to int8 costs on each instruction set, from the rules of that rounding.

A test's tolerance is this, times what its model makes of such an error. So a set with fine codes
fails where it rounds as coarsely as another may.
"""

import math
from functools import cache

import torch

from bitlean.formats.layouts import GROUP, WEIGHT_RUN_NORM
from bitlean.native.library import select_kernels
from bitlean.numerics.int8_codes import round_groups, round_inputs, round_rows
from tests.helpers import use_kernels

NARROW_SETS = ("avx2", "avx512bw")  # without VNNI, x86 sums products in 16 bits


def layer_rounding(scheme):
    """The relative error of a layer's product, on the kernels in use. 0 if it rounds no input."""
    if scheme == "int4":
        return _error_of(_in_narrow_groups if _has_narrow_sums() else _in_groups)
    return _error_of(_in_blocks) if scheme == "int8" else 0.0


def engine_rounding(scheme):
    """The same in the engine and in fused blocks, where wide sums allow codes of full range."""
    if scheme == "int8" and not _has_narrow_sums():
        return _error_of(round_rows)
    return layer_rounding(scheme)


def product_tolerance(scheme):
    """From the product with the decoded weight. A few outputs stray by a quarter from the mean."""
    return 2e-6 + 1.25 * layer_rounding(scheme)


def engine_tolerance(scheme, gain):
    """From the reference's result, for a model that magnifies a product's error by `gain`."""
    own = engine_rounding(scheme)
    with use_kernels("reference"):
        theirs = engine_rounding(scheme)
    # Where both round alike, a last bit moves only some of the codes.
    return 2e-5 + gain * math.hypot(own, theirs) * (0.6 if own == theirs else 1)


def _has_narrow_sums():
    return select_kernels().name in NARROW_SETS


@cache
def _error_of(rounding):
    rows = torch.randn(512, 256, generator=torch.Generator().manual_seed(0))
    return float((rounding(rows) - rows).norm() / rows.norm())


def _in_blocks(rows):
    return round_inputs(rows, WEIGHT_RUN_NORM)


def _in_groups(rows):
    return round_groups(rows, 4)


def _in_narrow_groups(rows):
    """As csrc/gemm/group_codes.h: the magnitudes of a run's 16 codes add up to 250 at most."""
    runs = rows.view(-1, GROUP // 2)
    steps = torch.maximum(runs.abs().amax(1) / 127, runs.abs().sum(1) / 250)[:, None]
    return ((runs / steps).round() * steps).view(rows.shape)
