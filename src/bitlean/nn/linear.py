"""Quantized linear layers, with bitsandbytes' constructors."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.nn.weight_operations import product
from bitlean.nn.weight_state import add_state_hooks
from bitlean.numerics.fp8_weights import FP8_DTYPES, Fp8Format
from bitlean.numerics.grouped_weights import GroupedFormat
from bitlean.numerics.int8_weights import Int8Format
from bitlean.numerics.nibble_weights import TABLES, NibbleFormat
from bitlean.numerics.schemes import format_for
from bitlean.numerics.weight_format import WeightFormat
from bitlean.ops.linear import FLOAT_DTYPES
from bitlean.ops.trainable_linear import trainable_linear

Device = torch.device | str | int | None


class QuantizedLinear(nn.Linear):
    """Its weight does the work. `bitlean.quantize` changes the class of an nn.Linear to one of
    the subclasses, so those have a default for each attribute."""

    def _freeze(self, format: WeightFormat) -> None:
        # Past register_parameter, which accelerate patches to rebuild a parameter from its class.
        self._parameters["weight"] = QuantizedWeight.from_floats(self.weight, format).as_parameter()
        add_state_hooks(self)

    def forward(self, input: Tensor) -> Tensor:
        # Module.__getattr__ is slow, but a parametrized or pruned tensor is found only there.
        own = self._parameters
        weight: Any = own["weight"] if "weight" in own else self.weight  # noqa: SIM401
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        if (
            torch.compiler.is_compiling()
            or type(weight) is not QuantizedWeight
            or weight.transposed
        ):
            return nn.functional.linear(input, weight, bias)
        # The same, without the microseconds that torch takes to find its way to the weight.
        output = weight.shortcut(input, bias)
        return product(input, weight.matrix, bias) if output is None else output

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={getattr(self.weight, 'scheme', 'float')}"


class Linear8bitLt(QuantizedLinear):
    """Multiplies rotated int8 weights and inputs.

    With `has_fp16_weights` it keeps float weights, of any dtype, and trains, with both gradients
    in int8 too; if it is too small to gain, it multiplies in float. Without, it is frozen and holds
    only int8. Input columns in which a magnitude reaches `threshold` are not rounded.
    """

    _threshold = 0.0

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        has_fp16_weights: bool = True,
        threshold: float = 0.0,
        index: None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if index is not None:
            raise ValueError("index has no effect in bitsandbytes, nor here: leave it out")
        format = Int8Format.for_shape("int8", output_features, input_features)
        format = replace(format, threshold=float(threshold))
        super().__init__(input_features, output_features, bias, device, dtype)
        self._threshold = format.threshold
        if not has_fp16_weights:
            self._freeze(format)

    @property
    def has_fp16_weights(self) -> bool:
        return not isinstance(self.weight, QuantizedWeight)

    @property
    def threshold(self) -> float:
        weight = self.weight
        return weight.threshold if isinstance(weight, QuantizedWeight) else self._threshold

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(self._parameters.get("weight"), QuantizedWeight):
            return super().forward(input)
        return trainable_linear(input, self.weight, self.bias, self._threshold)


class Linear4bit(QuantizedLinear):
    """A frozen layer of "int4", "nf4" or "fp4" weights. `compress_statistics` quantizes the scales
    of the last two; those of int4 are always float16.

    The input is rounded to `compute_dtype`, if one is given. The output has the input's dtype.
    """

    compute_dtype: torch.dtype | None = None

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if quant_type not in ("int4", *TABLES):
            raise ValueError(f"quant_type must be 'int4', 'nf4' or 'fp4', not {quant_type!r}")
        if quant_type == "int4" and not compress_statistics:
            raise ValueError("the scales of int4 are always float16: leave out compress_statistics")
        if compute_dtype is not None and compute_dtype not in FLOAT_DTYPES:
            raise ValueError(f"compute_dtype must be None or a float dtype, not {compute_dtype!r}")
        if quant_storage is not torch.uint8:
            raise ValueError("the codes are always held as torch.uint8: leave out quant_storage")
        format = format_for(quant_type, output_features, input_features)
        if isinstance(format, NibbleFormat):
            format = replace(format, nested=bool(compress_statistics))
        super().__init__(input_features, output_features, bias, device, dtype)
        self.compute_dtype = compute_dtype
        self._freeze(format)

    def forward(self, input: Tensor) -> Tensor:
        if self.compute_dtype is None:
            return super().forward(input)
        return super().forward(input.to(self.compute_dtype)).to(input.dtype)


class LinearFP8(QuantizedLinear):
    """A frozen layer of "e4m3fn" or "e5m2" weights, with a scale for each output."""

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        quant_type: str = "e4m3fn",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        schemes = {str(fp8).removeprefix("torch.float8_"): name for name, fp8 in FP8_DTYPES.items()}
        if quant_type not in schemes:
            raise ValueError(f"quant_type must be 'e4m3fn' or 'e5m2', not {quant_type!r}")
        format = format_for(schemes[quant_type], output_features, input_features)
        super().__init__(input_features, output_features, bias, device, dtype)
        self._freeze(format)


LAYERS: dict[type[WeightFormat], type[QuantizedLinear]] = {
    Int8Format: Linear8bitLt,
    GroupedFormat: Linear4bit,
    NibbleFormat: Linear4bit,
    Fp8Format: LinearFP8,
}
