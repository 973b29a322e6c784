"""Quantizing a model in place, and undoing that."""

from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

from bitlean.convert.hosts import update_config
from bitlean.convert.selection import Selection, forget_reasons
from bitlean.convert.sites import Site, tied_sites
from bitlean.formats.schemes import check_scheme
from bitlean.models.patterns import as_patterns
from bitlean.nn.linear import Linear8bitLt
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.nn.weight_state import with_threshold
from bitlean.numerics.schemes import format_for
from bitlean.ops.linear import is_finite

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model,
    scheme: str = "int8",
    *,
    skip: str | Iterable[str] | None = None,
    trainable: bool = False,
    embeddings: bool = False,
    heads: bool = False,
) -> Model:
    """Quantize the model's linear layers in place, and return it.

    Args:
        scheme: "int8", "int8-weight", "int4", "nf4", "fp4", "fp8" (e4m3fn) or "fp8-e5m2".
        skip: modules to leave in float. "head" fits "head.dense" and "a.head"; `*` fits anything.
        trainable: keep float weights that train, and multiply in int8.
        embeddings: quantize embedding tables too.
        heads: quantize the output heads of a transformers model too.
    """
    check_scheme(scheme)
    if trainable and (scheme != "int8" or embeddings):
        raise ValueError(
            'trainable=True needs the scheme "int8" and float embeddings. To train over another '
            "scheme, leave it out and add an adapter, such as LoRA"
        )
    plan = Selection(as_patterns(skip), embeddings, heads, trainable).plan(model)
    for first, *_ in plan.chosen:
        if not is_finite(first.weight):
            raise ValueError(f"{first.key} has NaN or infinity: mend it, or add its layer to skip")

    for sites in plan.chosen:
        if trainable:
            for site in sites:
                site.module.__class__ = Linear8bitLt
        else:
            install(sites, quantize_weight(sites[0], sites[0].weight, scheme).as_parameter())
    plan.note_reasons()
    update_config(model)
    return model


def quantize_weight(site: Site, floats: Tensor, scheme: str) -> QuantizedWeight:
    rows, columns = floats.shape[::-1] if site.transposed else floats.shape
    weight = QuantizedWeight.from_floats(floats, format_for(scheme, rows, columns), site.transposed)
    return with_threshold(weight, site.threshold)


def install(sites: list[Site], weight: nn.Parameter) -> None:
    for site in sites:
        site.install(weight)


def dequantize(model: Model) -> Model:
    """Turn quantized layers back into float ones that can train, in place, and return the model."""
    for sites in tied_sites(model):
        weight = sites[0].weight
        if isinstance(weight, QuantizedWeight):
            install(sites, nn.Parameter(weight.dequantize()))
        else:
            install([s for s in sites if s.name == "weight" and s.is_trainable_int8], weight)
    forget_reasons(model)
    update_config(model)
    return model
