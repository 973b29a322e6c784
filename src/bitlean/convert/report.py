"""What became of each weight of a model."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from bitlean.convert.selection import is_matrix, noted_reason
from bitlean.convert.sites import Site, tied_sites
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.ops.trainable_linear import MIN_SIDE, uses_int8


@dataclass(frozen=True)
class Layer:
    name: str
    shape: tuple[int, ...]
    scheme: str | None  # None if it is in float
    bytes: int  # 0 for all but the first of tied weights
    error: float | None  # the norm of the change over that of the weight, on up to 128 rows
    note: str  # why it is in float, or what it is tied to


@dataclass(frozen=True, repr=False)
class Summary:
    layers: tuple[Layer, ...]
    bytes: int  # of all parameters
    float_bytes: int  # the same, were they dequantized

    def __repr__(self) -> str:
        rows = [("layer", "shape", "scheme", "bytes", "error", "")]
        for layer in self.layers:
            error = "" if layer.error is None else f"{layer.error:.2%}"
            shape, size = "x".join(map(str, layer.shape)), f"{layer.bytes:,}"
            rows.append((layer.name, shape, layer.scheme or "float", size, error, layer.note))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, "<><>><", widths, strict=True)).rstrip()
            for row in rows
        ]
        quantized = sum(layer.scheme is not None for layer in self.layers)
        total = (
            f"{quantized} of {len(self.layers)} layers are quantized. Parameters take "
            f"{readable_bytes(self.bytes)}, and would take "
            f"{readable_bytes(self.float_bytes)} in float."
        )
        return "\n".join([*lines, total])


def summary(model: nn.Module) -> Summary:
    """Each layer's scheme, bytes and error, or why it is in float. Print it, or read `.layers`."""
    layers, total, float_total = [], 0, 0
    for sites in tied_sites(model):
        first, weight = sites[0], sites[0].weight
        if nn.parameter.is_lazy(weight):
            continue
        total, float_total = total + _bytes(weight), float_total + weight.nbytes
        if any(map(is_matrix, sites)):
            layers += [_describe(site, first) for site in sites]
    return Summary(tuple(layers), total, float_total)


def _bytes(weight: Tensor) -> int:
    return weight.stored_bytes if isinstance(weight, QuantizedWeight) else weight.nbytes


def _describe(site: Site, owner: Site) -> Layer:
    weight, scheme, error = site.weight, None, None
    note = "" if site is owner else f"tied to {owner.label}"
    if isinstance(weight, QuantizedWeight):
        scheme = weight.scheme
        if not (weight.is_meta or math.isnan(weight.error)):
            error = float(weight.error)
    elif site.is_trainable_int8 and not uses_int8(weight, site.threshold):
        note = "too small to gain from int8" if min(weight.shape) < MIN_SIDE else "it is float64"
    elif site.is_trainable_int8:
        scheme, note = "int8", "trains over float weights"
    else:
        note = noted_reason(site) or note or "it was not quantized"
    size = _bytes(weight) if site is owner else 0
    return Layer(site.label, tuple(weight.shape), scheme, size, error, note)


def readable_bytes(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**power:.{bool(power):d}f} {('bytes', 'kB', 'MB', 'GB')[power]}"
