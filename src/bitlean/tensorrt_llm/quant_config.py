"""TensorRT-LLM's description of a quantization, and the scheme of ours that it stands for."""

from dataclasses import dataclass, fields

from bitlean.formats.layouts import NIBBLE_BLOCKS
from bitlean.models.patterns import as_patterns
from bitlean.tensorrt_llm.dict_fields import DictFields

_SCHEMES = {
    "NO_QUANT": None,
    "W8A8_SQ_PER_CHANNEL": "int8",
    "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN": "int8",
    "W8A16": "int8-weight",
    "W4A16": "nf4",
    "FP8": "fp8",
}
_OTHER_ALGORITHMS = (
    *("W4A16_AWQ", "W4A8_AWQ", "W8A16_GPTQ", "W4A16_GPTQ", "W8A8_SQ_PER_TENSOR_PLUGIN"),
    *("W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN", "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN"),
    *("W4A8_QSERVE_PER_GROUP", "W4A8_QSERVE_PER_CHANNEL", "FP8_PER_CHANNEL_PER_TOKEN"),
    *("FP8_BLOCK_SCALES", "INT8", "MIXED_PRECISION", "NVFP4", "W4A8_NVFP4_FP8"),
    *("W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8", "W4A16_MXFP4"),
)


@dataclass
class QuantConfig(DictFields):
    """`group_size` is the block of W4A16, and `exclude_modules` are globs of layers to leave in
    float. The other fields belong to algorithms that bitlean lacks, and must keep their
    defaults."""

    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None
    group_size: int = 128
    smoothquant_val: float = 0.5
    clamp_val: list[float] | None = None
    use_meta_recipe: bool = False
    has_zero_point: bool = False
    pre_quant_scale: bool = False
    exclude_modules: list[str] | None = None

    def __post_init__(self) -> None:
        self.quant_algo = getattr(self.quant_algo, "name", self.quant_algo)  # of an enum
        choices = f"choose one of {', '.join(_SCHEMES)}"
        if self.quant_algo in _OTHER_ALGORITHMS:
            raise NotImplementedError(f"bitlean does not have {self.quant_algo}: {choices}")
        if self.quant_algo not in (None, *_SCHEMES):
            raise ValueError(f"there is no quant_algo {self.quant_algo!r}: {choices}")
        if self.exclude_modules is not None:
            self.exclude_modules = list(as_patterns(self.exclude_modules))

        used = ["quant_algo", "exclude_modules"]
        if self.quant_algo == "W4A16":
            used.append("group_size")
        for field in fields(self):
            if field.name not in used and getattr(self, field.name) != field.default:
                raise NotImplementedError(
                    f"{field.name} has no effect on {self.quant_algo or 'a float model'} here: "
                    "leave it out"
                )
        if self.group_size not in NIBBLE_BLOCKS:
            raise ValueError(f"group_size must be one of {NIBBLE_BLOCKS}, not {self.group_size!r}")

    @property
    def scheme(self) -> str | None:
        return _SCHEMES[self.quant_algo or "NO_QUANT"]
