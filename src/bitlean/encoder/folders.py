"""The three kinds of folder that an encoder is read from: transformers', TensorRT-LLM's, ours."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlean.convert.files import Checkpoint, CheckpointError, blaming, read_json, weight_files
from bitlean.convert.hub import (
    SIDE_FILES,
    WEIGHT_FILES,
    HubOptions,
    model_folder,
    transformer_folder,
)
from bitlean.encoder.config import has_ranks, read_config
from bitlean.encoder.quant_config import QuantConfig
from bitlean.encoder.stored_names import rank_key, stored_name
from bitlean.formats.schemes import check_version
from bitlean.models.layout import Entry, entries_of, head_modules
from bitlean.models.spec import Vocabulary
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.runtime.weights import MissingTensorError, find_tensor, from_transformers

OWN_FILE = "encoder.safetensors"
OPTIONS_KEY = "bitlean_encoder"  # in its config.json
VERSION = 2


def rank_file(rank: int) -> str:
    return f"rank{rank}.safetensors"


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
        self._has_ranks = has_ranks(self.values)
        with naming(inner / "config.json"), blaming(inner / "config.json"):
            check_version(self.values.get(OPTIONS_KEY, {}).get("version", 1), VERSION)
        with naming(inner / "config.json"):
            self.config, self.spec = read_config(self.values)

        self.is_own = (self.path / OWN_FILE).is_file()
        if self.is_own or not self._has_ranks:
            self._checkpoints = [Checkpoint(weight_files(inner, OWN_FILE))]
        else:
            with naming(self.path / "config.json"):
                self.spec.shard(self.config.mapping.tp_size)
            paths = [self.path / rank_file(rank) for rank in range(self.config.mapping.tp_size)]
            self._checkpoints = [Checkpoint([path]) for path in paths]
        # Few callers need a language model's head, and many checkpoints come without.
        if self.spec.head and self.spec.head.kind == "lm" and not self._has_head():
            self.spec = replace(self.spec, head=None)

    def _has_head(self) -> bool:
        try:
            for module in head_modules(self.spec):
                for entry in module.entries():
                    self.tensor(entry)
        except MissingTensorError:
            return False
        return True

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

    def tensor(self, entry: Entry) -> Tensor | None:
        """Return the whole of it, or None if it is the table of words again.

        It may be mapped from its file, and in a folder of ours be quantized.
        """
        last = self.spec.head.steps[-1] if self.spec.head else None
        if not (
            isinstance(last, Vocabulary) and last.is_tied and entry.name == f"{last.name}.weight"
        ):
            return self._read(entry)
        # As in transformers, one that the checkpoint has holds, whatever the config says.
        try:
            own = self._read(entry)
        except MissingTensorError:
            return None
        words = self._read(entries_of(self.spec)[0])
        return None if own.dtype == words.dtype and own.equal(words) else own

    def _read(self, entry: Entry) -> Tensor:
        first, ranks = self._checkpoints[0], len(self._checkpoints)
        if self.is_own:
            return find_tensor(first, [stored_name(entry.name)], entry.shape)
        if not self._has_ranks:
            return from_transformers(first, self.spec, entry)
        shape = tuple(
            n // ranks if axis == entry.split else n for axis, n in enumerate(entry.shape)
        )
        shards = [find_tensor(c, [rank_key(self.spec, entry)], shape) for c in self._checkpoints]
        if entry.split is None or ranks == 1:
            return shards[0]
        pieces = zip(*(shard.chunk(len(entry.module.pieces)) for shard in shards), strict=True)
        return torch.cat([torch.cat(piece, entry.split) for piece in pieces])
