"""The folders that name tensors as TensorRT-LLM does: its own, and those that Encoder saves."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitlean.checkpoints.safetensors_file import write_arrays
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.stored_names import rank_key, stored_name
from bitlean.checkpoints.tensors import LazyTensor, Tensors, find_tensor, read_safetensors
from bitlean.formats.floats import Array
from bitlean.formats.quantized import Quantized, Weight, to_arrays
from bitlean.formats.schemes import check_version
from bitlean.models.layout import Entry
from bitlean.tensorrt_llm.quant_config import QuantConfig

OWN_FILE = "encoder.safetensors"
OPTIONS_KEY = "bitlean_encoder"  # in its config.json
_VERSION = 2


class SavedOptions(NamedTuple):
    """What a folder of Encoder remembers of `from_pretrained`."""

    quant: QuantConfig | None = None
    max_length: int | None = None
    is_strict: bool = True  # else a setting that cannot be followed is only a warning

    @classmethod
    def read(cls, config: dict[str, Any]) -> "SavedOptions":
        """Version 1 may lack any key. Its folders have always run without such settings."""
        saved = config.get(OPTIONS_KEY, {})
        check_version(saved.get("version", 1), _VERSION)
        quant, max_length = saved.get("quant"), saved.get("max_length")
        return cls(
            QuantConfig.from_dict(quant) if quant else None,
            None if max_length is None else int(max_length),
            bool(saved.get("strict")),
        )

    def to_config(self) -> dict[str, Any]:
        saved = {"quant": self.quant and self.quant.to_dict(), "max_length": self.max_length}
        return {OPTIONS_KEY: saved | {"version": _VERSION, "strict": self.is_strict}}


@dataclass
class SavedEncoder(Source):
    """Its weights are joined, and perhaps quantized, as the engine takes them."""

    @property
    def norm_offset(self) -> float:
        return 0.0

    @property
    def scheme(self) -> str | None:
        return next((t.kind for t in self.tensors.values() if t.is_quantized), None)

    def find(self, entry: Entry) -> list[LazyTensor]:
        return [find_tensor(self.tensors, [stored_name(entry.name)], entry.shape)]


def write_weights(folder: Path, weights: dict[str, Weight]) -> None:
    arrays: dict[str, Array] = {}
    for name, weight in weights.items():
        key = stored_name(name)
        arrays |= to_arrays(key, weight) if isinstance(weight, Quantized) else {key: weight}
    write_arrays(folder / OWN_FILE, arrays)


def rank_file(rank: int) -> str:
    return f"rank{rank}.safetensors"


def read_ranks(folder: Path, count: int) -> Tensors:
    """Each key starts with its rank's number."""
    return {
        f"{rank}/{key}": tensor
        for rank in range(count)
        for key, tensor in read_safetensors([folder / rank_file(rank)]).items()
    }


@dataclass
class RankFiles(Source):
    """A checkpoint of TensorRT-LLM, which has a share of each tensor in each rank's file."""

    def find(self, entry: Entry) -> list[LazyTensor]:
        ranks, key = self.config["mapping"]["tp_size"], rank_key(self.spec, entry)
        shape = tuple(
            n // ranks if axis == entry.split else n for axis, n in enumerate(entry.shape)
        )
        shards = [find_tensor(self.tensors, [f"{rank}/{key}"], shape) for rank in range(ranks)]
        if entry.split is None or ranks == 1:
            return shards[:1]
        return [shards[0]._replace(read=partial(_joined, entry, shards), shape=entry.shape)]


def _joined(entry: Entry, shards: list[LazyTensor]) -> Array:
    """Each shard has its share of q, then of k, then of v."""
    count = len(entry.module.pieces) if entry.split == 0 else 1
    by_rank = [np.split(np.asarray(shard.read()), count) for shard in shards]
    return np.concatenate([np.concatenate(p, entry.split) for p in zip(*by_rank, strict=True)])
