"""The three kinds of folder that an encoder is read from: transformers', TensorRT-LLM's, ours."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlean.convert.files import Checkpoint, CheckpointError, read_json, weight_files
from bitlean.convert.hub import (
    SIDE_FILES,
    WEIGHT_FILES,
    HubOptions,
    model_folder,
    transformer_folder,
)
from bitlean.encoder.config import BERTConfig
from bitlean.encoder.layout import Entry, check_divides, head_of
from bitlean.encoder.quant_config import QuantConfig
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.ops.linear import FLOAT_DTYPES

OWN_FILE = "encoder.safetensors"
OPTIONS_KEY = "bitlean_encoder"  # in its config.json
ACTIVATION_NAMES = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    "relu": "relu",
}
_OLD_NORM_NAMES = {"weight": "gamma", "bias": "beta"}


def rank_file(rank: int) -> str:
    return f"rank{rank}.safetensors"


def rank_key(config: BERTConfig, entry: Entry) -> str:
    """TensorRT-LLM calls the body "bert" wherever there is a head, RoBERTa's too."""
    return f"bert.{entry.name}" if head_of(config) and entry.module.role != "head" else entry.name


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """For the readers of a JSON file, whose values may be of any type."""
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"cannot use {path}: {cause}. Mend it, or fetch it again") from None


class ModelFolder:
    def __init__(self, name: str | os.PathLike[str], hub: HubOptions | None = None) -> None:
        patterns = (*SIDE_FILES, *WEIGHT_FILES, OWN_FILE, "rank*.safetensors")
        self.path = model_folder(name, patterns, hub, whole=True)
        is_written_by_us = any((self.path / file).is_file() for file in (OWN_FILE, rank_file(0)))
        inner = self.path if is_written_by_us else transformer_folder(self.path)
        if not (inner / "config.json").is_file():
            is_adapter = any(
                (self.path / sub / "adapter_config.json").exists() for sub in ("", "adapter")
            )
            remedy = "merge its adapter first" if is_adapter else "give the folder of a model"
            raise FileNotFoundError(f"{self.path} has no config.json: {remedy}")
        self.values: dict[str, Any] = read_json(inner / "config.json")
        self._has_ranks = "architecture" in self.values and "model_type" not in self.values
        with naming(inner / "config.json"):
            read = BERTConfig.from_dict if self._has_ranks else BERTConfig.from_hugging_face
            self.config: BERTConfig = read(self.values)
            _check_supported(self.config)

        self.is_own = (self.path / OWN_FILE).is_file()
        if self.is_own or not self._has_ranks:
            self._checkpoints = [Checkpoint(weight_files(inner, OWN_FILE))]
        else:
            with naming(self.path / "config.json"):
                check_divides(self.config, self.config.mapping.tp_size)
            paths = [self.path / rank_file(rank) for rank in range(self.config.mapping.tp_size)]
            self._checkpoints = [Checkpoint([path]) for path in paths]

    def saved_options(self) -> tuple[str | QuantConfig | None, int | None]:
        """The `quant` and `max_length` with which a folder of ours was saved."""
        with naming(self.path / "config.json"):
            options = self.values.get(OPTIONS_KEY, {})
            quant, max_length = options.get("quant"), options.get("max_length")
            saved = QuantConfig.from_dict(quant) if quant else self.own_scheme
            return saved, None if max_length is None else int(max_length)

    @property
    def own_scheme(self) -> str | None:
        """That of a quantized folder of ours."""
        tensors = self._checkpoints[0].tensors.values() if self.is_own else ()
        return next((t.scheme for t in tensors if isinstance(t, QuantizedWeight)), None)

    def tensor(self, entry: Entry) -> Tensor:
        """Return the whole of it. It may be mapped from its file, and in ours be quantized."""
        first = self._checkpoints[0]
        if self.is_own:
            return self._find(first, [entry.name], entry.shape)
        if self._has_ranks:
            key, shape = rank_key(self.config, entry), entry.shard_shape(len(self._checkpoints))
            return entry.join([self._find(shard, [key], shape) for shard in self._checkpoints])

        module, pieces = entry.module, []
        kinds = [entry.kind] + [_OLD_NORM_NAMES[entry.kind]] * (module.role == "norm")
        shape = (entry.shape[0] // len(module.theirs), *entry.shape[1:])
        for name in module.theirs:
            keys = [f"{body}{name}.{kind}" for body in ("", "bert.", "roberta.") for kind in kinds]
            piece = self._find(first, keys, shape)
            pieces.append(piece.dequantize() if isinstance(piece, QuantizedWeight) else piece)
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def _find(self, checkpoint: Checkpoint, keys: list[str], shape: tuple[int, ...]) -> Tensor:
        key = next((key for key in keys if key in checkpoint.tensors), None)
        if key is None:
            file = next(iter(checkpoint.files.values()), self.path)
            problem = f"{file} lacks {keys[0]}, which {self.config.architecture} needs"
        elif (tensor := checkpoint.tensors[key]).shape != shape or tensor.dtype not in FLOAT_DTYPES:
            problem = (
                f"{checkpoint.files[key]} has {key} as {tuple(tensor.shape)} of {tensor.dtype}, "
                f"where config.json calls for {shape} floats"
            )
        else:
            return tensor
        raise CheckpointError(f"{problem}: fetch or export the model again")


def _check_supported(config: BERTConfig) -> None:
    unsupported = {
        "num_key_value_heads": config.num_key_value_heads != config.num_attention_heads,
        "qk_layernorm": config.qk_layernorm,
        "use_parallel_embedding": config.use_parallel_embedding,
        "mapping": config.mapping.world_size != config.mapping.tp_size,
        "hidden_act": config.hidden_act not in ACTIVATION_NAMES,
    }
    for name, is_unsupported in unsupported.items():
        if is_unsupported:
            raise NotImplementedError(
                f"Encoder does not support {name}={getattr(config, name)!r}: run this model with "
                "transformers"
            )
    if (
        config.is_roberta
        and not 0 <= (config.pad_token_id or 0) < (config.max_position_embeddings or 0) - 2
    ):
        raise ValueError(f"its pad_token_id, {config.pad_token_id}, leaves no positions")
