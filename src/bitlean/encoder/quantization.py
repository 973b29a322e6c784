"""An encoder's choice of scheme."""

from typing import Any, NamedTuple

from bitlean.checkpoints.stored_names import is_named
from bitlean.formats.schemes import check_scheme
from bitlean.models.layout import modules_of
from bitlean.models.spec import ModelSpec
from bitlean.tensorrt_llm.quant_config import QuantConfig


class Quantization(NamedTuple):
    scheme: str | None
    excluded: tuple[str, ...] = ()
    block: int | None = None  # of a 4-bit scheme, if not the usual

    @classmethod
    def of(cls, quant: Any) -> "Quantization":
        if isinstance(quant, cls):
            return quant
        if isinstance(quant, QuantConfig):
            block = quant.group_size if quant.scheme == "nf4" else None
            return cls(quant.scheme, tuple(quant.exclude_modules or ()), block)
        if quant is not None:
            check_scheme(quant)
        return cls(None if quant is None else str(quant))

    @classmethod
    def default_for(cls, spec: ModelSpec) -> "Quantization":
        if spec.is_chaotic:
            return cls(None)
        # A language model's vector is one token's, so no mean evens out attention's errors.
        is_causal = any(attention.is_causal for attention in spec.attentions)
        return cls("int8", ("attention.qkv",) if is_causal else ())

    def in_float(self, spec: ModelSpec) -> tuple[str, ...]:
        """The names of the modules that are excluded."""
        names: list[str] = []
        for pattern in self.excluded:
            if not (found := [m.name for m in modules_of(spec) if is_named(spec, m, pattern)]):
                raise ValueError(
                    f"exclude_modules has {pattern!r}, which names no module. They are called like "
                    "layers.0.attention.qkv, .attention.dense, .mlp.fc and .mlp.proj"
                )
            names += found
        return tuple(names)
