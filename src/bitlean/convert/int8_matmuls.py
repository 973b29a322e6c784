"""Faster training over frozen weights."""

from torch import nn

from bitlean.convert.quantization import Model
from bitlean.convert.selection import is_adapter
from bitlean.convert.sites import sites_of
from bitlean.nn.linear import Linear8bitLt
from bitlean.nn.quantized_weight import QuantizedWeight


def use_int8_matmuls(model: Model, enabled: bool = True) -> Model:
    """Have the model's linear layers multiply in int8, forward and backward, and return it.

    It holds for every scheme and for float layers, such as an output head, but not for adapters.
    Each product gains an error of about 1.5%. No weight changes, and no checkpoint records it.
    """
    sites = [site for site in sites_of(model) if not is_adapter(site)]
    quantized = [site.weight for site in sites if isinstance(site.weight, QuantizedWeight)]
    floats = [
        site.module
        for site in sites
        if site.is_linear and site.can_change_class and type(site.weight) is nn.Parameter
    ]
    if not (quantized or floats):
        raise ValueError(
            "the model has neither a quantized weight nor a plain nn.Linear: quantize it first"
        )
    for weight in quantized:
        weight.hold(
            weight.matrix._replace(int8_matmuls=bool(enabled)), weight.transposed, weight.error
        )
    for module in floats:
        module.__class__ = Linear8bitLt if enabled else nn.Linear
    return model
