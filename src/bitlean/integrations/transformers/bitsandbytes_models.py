"""Loading models that were saved with bitsandbytes, without it."""

import copy
import os
from importlib.util import find_spec
from typing import Any

from transformers import AutoConfig
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from bitlean.integrations.transformers.config import BitleanConfig
from bitlean.integrations.transformers.quantizer import BitleanQuantizer


def load_bitsandbytes(model_class: Any, name: str | os.PathLike[str], **options: Any) -> Any:
    """`model_class.from_pretrained(name, **options)`, with the same weights on our layers."""
    hub_options = ("revision", "cache_dir", "token", "local_files_only", "subfolder")
    config = options.pop("config", None) or AutoConfig.from_pretrained(
        name, **{option: options[option] for option in hub_options if option in options}
    )
    theirs = dict(getattr(config, "quantization_config", None) or {})
    if not is_bitsandbytes(theirs):
        raise ValueError(f"{name} was not saved with bitsandbytes: load it with from_pretrained")
    config = copy.deepcopy(config)
    config.quantization_config = _equivalent(theirs).to_dict()
    return model_class.from_pretrained(name, config=config, **options)


def is_bitsandbytes(config: dict[str, Any]) -> bool:
    return bool(config.get("load_in_4bit") or config.get("load_in_8bit"))


def _equivalent(theirs: dict[str, Any]) -> BitleanConfig:
    if theirs.get("load_in_8bit"):
        return BitleanConfig("int8", threshold=theirs.get("llm_int8_threshold", 6.0))
    return BitleanConfig(theirs.get("bnb_4bit_quant_type", "fp4"))


class _StandIn(BitleanQuantizer):
    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(_equivalent(quantization_config.to_dict()), **options)
        if not self.pre_quantized:
            raise ImportError(
                "BitsAndBytesConfig needs bitsandbytes, which is not installed: pass "
                f"BitleanConfig({self.quantization_config.scheme!r}) in its place"
            )


# Without bitsandbytes, from_pretrained could only fail on these.
if find_spec("bitsandbytes") is None:
    AUTO_QUANTIZER_MAPPING.update(bitsandbytes_4bit=_StandIn, bitsandbytes_8bit=_StandIn)
