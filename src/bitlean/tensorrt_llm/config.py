"""A model in TensorRT-LLM's fields: an adapter to and from transformers' config."""

import copy
import os
from typing import TYPE_CHECKING, Any, Self

from bitlean.files.hub import model_folder
from bitlean.files.json_files import read_json
from bitlean.formats.floats import KERNEL_DTYPES
from bitlean.models.config import Config, unsupported
from bitlean.models.spec import ModelSpec
from bitlean.tensorrt_llm.mapping import Mapping
from bitlean.tensorrt_llm.quant_config import QuantConfig

if TYPE_CHECKING:
    import torch

_BARE_MODELS = {
    "bert": "BertModel",
    "roberta": "RobertaModel",
    "xlm-roberta": "XLMRobertaModel",
    "camembert": "CamembertModel",
}
# Far above any real encoder's.
_LIMITS = {
    "hidden_size": 2**16,
    "num_hidden_layers": 2**10,
    "num_attention_heads": 2**12,
    "num_key_value_heads": 2**12,
    "head_size": 2**12,
    "intermediate_size": 2**20,
    "vocab_size": 2**24,
    "max_position_embeddings": 2**24,
    "type_vocab_size": 2**16,
    "num_labels": 2**24,
}


class BERTConfig:
    """Keywords that are not among its fields become attributes too, and part of `to_dict`."""

    def __init__(
        self,
        *,
        architecture: str,
        dtype: "str | torch.dtype",
        hidden_size: int,
        num_hidden_layers: int,
        num_attention_heads: int,
        vocab_size: int | None = None,
        hidden_act: str = "gelu",
        logits_dtype: str = "float32",
        norm_epsilon: float = 1e-5,
        runtime_defaults: dict[str, Any] | None = None,
        position_embedding_type: str = "learned_absolute",
        num_key_value_heads: int | None = None,
        intermediate_size: int | None = None,
        max_position_embeddings: int | None = None,
        mapping: Mapping | dict[str, Any] | None = None,
        quantization: QuantConfig | dict[str, Any] | None = None,
        use_parallel_embedding: bool = False,
        embedding_sharding_dim: int = 0,
        head_size: int | None = None,
        qk_layernorm: bool = False,
        rotary_embedding_dim: int | None = None,
        is_roberta: bool = False,
        type_vocab_size: int = 2,
        pad_token_id: int | None = None,
        num_labels: int | None = None,
        **extras: Any,
    ) -> None:
        _check_sizes(hidden_size=hidden_size, num_attention_heads=num_attention_heads)
        if head_size is None and hidden_size % num_attention_heads:
            raise ValueError(
                f"hidden_size, {hidden_size}, is no multiple of num_attention_heads, "
                f"{num_attention_heads}: give head_size"
            )
        if position_embedding_type not in ("absolute", "learned_absolute"):
            raise NotImplementedError(
                f"position_embedding_type {position_embedding_type!r} is not supported, only "
                "absolute positions: run this model with transformers"
            )
        if not (isinstance(norm_epsilon, int | float) and 0 <= norm_epsilon < 1):
            raise ValueError(f"norm_epsilon must be from 0 to 1, not {norm_epsilon!r}")
        if not (pad_token_id is None or type(pad_token_id) is int):
            raise ValueError(f"pad_token_id must be a whole number, not {pad_token_id!r}")

        self.architecture = str(architecture)
        self.dtype = _dtype_name(dtype)
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.num_attention_heads = num_attention_heads
        self.hidden_act = hidden_act
        self.logits_dtype = _dtype_name(logits_dtype)
        self.norm_epsilon = norm_epsilon
        self.runtime_defaults = runtime_defaults
        self.position_embedding_type = "learned_absolute"
        self.num_key_value_heads = _or(num_key_value_heads, num_attention_heads)
        self.intermediate_size = _or(intermediate_size, 4 * hidden_size)
        self.max_position_embeddings = max_position_embeddings
        self.mapping: Mapping = _as(Mapping, mapping)
        self.quantization: QuantConfig = _as(QuantConfig, quantization)
        self.use_parallel_embedding = use_parallel_embedding
        self.embedding_sharding_dim = embedding_sharding_dim
        self.head_size = _or(head_size, hidden_size // num_attention_heads)
        self.qk_layernorm = qk_layernorm
        self.rotary_embedding_dim = _or(rotary_embedding_dim, self.head_size)
        self.is_roberta = is_roberta
        self.type_vocab_size = type_vocab_size
        self.pad_token_id = pad_token_id
        self.num_labels = num_labels
        optional = ("vocab_size", "max_position_embeddings", "num_labels")
        sizes = {name: getattr(self, name) for name in _LIMITS}
        _check_sizes(**{n: v for n, v in sizes.items() if v is not None or n not in optional})
        if taken := [name for name in extras if hasattr(self, name)]:
            raise ValueError(f"a config cannot have a field called {taken[0]}: rename it")
        self.__dict__.update(extras)

    def to_dict(self) -> dict[str, Any]:
        """Without the mapping's rank, which belongs to a process."""
        values = copy.deepcopy(vars(self))
        values.update(mapping=self.mapping.to_dict(), quantization=self.quantization.to_dict())
        del values["mapping"]["rank"]
        return values

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(**copy.deepcopy(values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BERTConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"BERTConfig({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"

    @classmethod
    def from_hugging_face(
        cls,
        hf_config_or_dir: Any,
        dtype: "str | torch.dtype" = "auto",
        mapping: Mapping | None = None,
        quant_config: QuantConfig | None = None,
        **kwargs: Any,
    ) -> Self:
        """From a transformers config or its dict, a folder or a hub name. `kwargs` beat its values.

        The dtype "auto" is the model's, or float16 in place of float32 or of none.
        """
        given = _hugging_face_values(hf_config_or_dir)
        kind = given.get("model_type")
        if not isinstance(kind, str) or kind not in _BARE_MODELS:
            raise NotImplementedError(
                f"the model type {kind!r} is not supported, only {', '.join(_BARE_MODELS)}: run it "
                "with transformers and bitlean.quantize"
            )
        if given.get("is_decoder"):
            raise NotImplementedError("is_decoder is set, and only encoders are supported")
        architectures = given.get("architectures") or [_BARE_MODELS[kind]]
        # A config.json may leave out what has transformers' default.
        values = {
            "architecture": architectures if isinstance(architectures, str) else architectures[0],
            "dtype": automatic_dtype(given) if dtype == "auto" else dtype,
            "vocab_size": given.get("vocab_size", 50265 if kind == "roberta" else 30522),
            "hidden_size": given.get("hidden_size", 768),
            "num_hidden_layers": given.get("num_hidden_layers", 12),
            "num_attention_heads": given.get("num_attention_heads", 12),
            "num_key_value_heads": given.get("num_key_value_heads"),
            "head_size": given.get("kv_channels") or given.get("head_dim"),
            "intermediate_size": given.get("intermediate_size", 3072),
            "hidden_act": given.get("hidden_act", "gelu"),
            "norm_epsilon": given.get("layer_norm_eps", 1e-12),
            "position_embedding_type": given.get("position_embedding_type") or "absolute",
            "max_position_embeddings": given.get("max_position_embeddings", 512),
            "mapping": mapping,
            "quantization": quant_config,
            "is_roberta": kind != "bert",
            "type_vocab_size": given.get("type_vocab_size", 2),
            "pad_token_id": given.get("pad_token_id", 0 if kind == "bert" else 1),
            "num_labels": len(given.get("id2label") or ()) or given.get("num_labels", 2),
        }
        return cls(**values | kwargs)


def config_of(values: dict[str, Any], spec: ModelSpec) -> BERTConfig:
    """From a config.json of TensorRT-LLM, or one of transformers, of any family."""
    if has_ranks(values):
        return BERTConfig.from_dict(values)
    if (kind := values["model_type"]) in _BARE_MODELS:
        return BERTConfig.from_hugging_face(values)
    if not spec.blocks:
        raise NotImplementedError("TensorRT-LLM has no config for a static embedder")
    attention, mlp, given = spec.blocks[0].attention, spec.blocks[0].mlp, Config(values)
    return BERTConfig(
        architecture=given.architecture or str(kind),
        dtype=automatic_dtype(values, spec),
        vocab_size=spec.vocabulary,
        hidden_size=spec.hidden,
        num_hidden_layers=len(spec.blocks),
        num_attention_heads=attention.heads,
        num_key_value_heads=attention.kv_heads,
        head_size=attention.head_size,
        intermediate_size=mlp.inner,
        hidden_act=mlp.activation,
        norm_epsilon=spec.epsilon,
        max_position_embeddings=spec.positions,
        type_vocab_size=spec.types or 1,
        pad_token_id=values.get("pad_token_id"),
        num_labels=given.labels,
        model_type=kind,
    )


def has_ranks(values: dict[str, Any]) -> bool:
    """Whether a config.json is TensorRT-LLM's."""
    return "architecture" in values and "model_type" not in values


def is_bert(config: BERTConfig) -> bool:
    return getattr(config, "model_type", "bert") == "bert"


def as_transformers(config: BERTConfig) -> dict[str, Any]:
    """The values of a config.json of transformers that describes the same model."""
    refused = {
        "num_key_value_heads": config.num_key_value_heads != config.num_attention_heads,
        "qk_layernorm": config.qk_layernorm,
        "use_parallel_embedding": config.use_parallel_embedding,
        "mapping": config.mapping.world_size != config.mapping.tp_size,
    }
    for name in filter(refused.get, refused):
        raise unsupported(name, getattr(config, name))
    return config.to_dict() | {
        "model_type": "roberta" if config.is_roberta else "bert",
        "architectures": [config.architecture],
        "head_dim": config.head_size,
        "layer_norm_eps": config.norm_epsilon,
        "pad_token_id": config.pad_token_id or 0,
    }


def automatic_dtype(given: dict[str, Any], spec: ModelSpec | None = None) -> str:
    """The model's own 16 bits, or else float16, which language models' activations outgrow."""
    saved = str(given.get("dtype") or given.get("torch_dtype")).removeprefix("torch.")
    if saved not in ("None", "float32"):
        return saved
    return "bfloat16" if spec and spec.is_rms else "float16"


def _hugging_face_values(source: Any) -> dict[str, Any]:
    if isinstance(source, str | os.PathLike):
        source = read_json(model_folder(source, ("config.json",)) / "config.json")
    elif hasattr(source, "to_dict"):
        source = source.to_dict()
    if not isinstance(source, dict):
        raise TypeError(f"a transformers config, a folder or a hub name is needed, not {source!r}")
    return source


def _or(value: int | None, default: int) -> int:
    return default if value is None else value


def _as(kind: Any, value: Any) -> Any:
    if not (value is None or isinstance(value, kind | dict)):
        raise TypeError(f"a {kind.__name__} or its dict is needed, not {value!r}")
    return value if isinstance(value, kind) else kind.from_dict(value or {})


def _dtype_name(dtype: "str | torch.dtype") -> str:
    if (name := str(dtype).removeprefix("torch.")) not in KERNEL_DTYPES:
        raise ValueError(f"the dtype must be one of {', '.join(KERNEL_DTYPES)}, not {dtype!r}")
    return name


def _check_sizes(**sizes: Any) -> None:
    for name, value in sizes.items():
        if type(value) is not int or not 0 < value <= _LIMITS[name]:
            raise ValueError(
                f"{name} must be a whole number from 1 to {_LIMITS[name]:,}, not {value!r}"
            )
