"""The `quantization_config` of bitlean's models."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from bitlean.convert.hosts import METHOD
from bitlean.convert.selection import Selection
from bitlean.formats.layouts import check_threshold
from bitlean.formats.schemes import FORMAT_VERSION, check_scheme, check_version
from bitlean.models.patterns import as_patterns


class _Method(StrEnum):
    """diffusers reads the `value`."""

    BITLEAN = METHOD


@register_quantization_config(METHOD)
class BitleanConfig(QuantizationConfigMixin):
    """Has `from_pretrained` quantize each weight as it is read.

    The arguments are those of `bitlean.quantize`, and `threshold` that of `Linear8bitLt`.
    """

    def __init__(
        self,
        scheme: str = "int8",
        *,
        skip: str | Iterable[str] | None = None,
        embeddings: bool = False,
        heads: bool = False,
        threshold: float = 0.0,
    ) -> None:
        check_scheme(scheme)
        check_threshold(threshold)
        if threshold and scheme != "int8":
            raise ValueError(f"{scheme} does not round inputs, so leave out threshold")
        self.quant_method: Any = _Method.BITLEAN
        self.format_version = FORMAT_VERSION
        self.scheme = scheme
        self.skip = list(as_patterns(skip))
        self.embeddings = embeddings
        self.heads = heads
        self.threshold = threshold

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        options = {name: value for name, value in config_dict.items() if name != "quant_method"}
        try:
            check_version(options.pop("format_version", FORMAT_VERSION))
            return super().from_dict(options, return_unused_kwargs, **kwargs)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"cannot use the quantization_config of config.json: {error}"
            ) from None

    def selection(self) -> Selection:
        return Selection(tuple(self.skip), self.embeddings, self.heads)


def check_one_device(device_map: Any) -> None:
    devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
    if len(devices) > 1 or "disk" in devices:
        raise ValueError(
            "a model that bitlean quantizes lives in the memory of one device, and device_map "
            f"puts it on {' and '.join(sorted(devices))}: give it a single one with room enough"
        )
