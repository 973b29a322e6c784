"""Saving a language model with its adapter merged, a tensor at a time."""

import json
from pathlib import Path
from typing import Any

import torch

from bitlean.backends.arrays import to_array, to_tensor
from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.safetensors_file import write_one_by_one
from bitlean.checkpoints.source import Source
from bitlean.errors import UserError
from bitlean.files.atomic import writing
from bitlean.formats.floats import Array, is_finite
from bitlean.formats.layouts import tiles_of
from bitlean.numerics.rounding import round_stochastically


def save_merged(source: Source, folder: Path, dtype: torch.dtype, settings: dict[str, Any]) -> None:
    """`source` has the adapter, and `settings` are added to its config."""
    tensors, name = source.in_transformers(), str(dtype).removeprefix("torch.")
    generator = torch.Generator().manual_seed(0)
    # Some checkpoints keep a few vectors in float32 on purpose.
    kinds = {
        key: "float32" if (len(tensor.shape), tensor.kind) == (1, "float32") else name
        for key, tensor in tensors.items()
    }

    def read(key: str) -> Array:
        if not is_finite(floats := as_array(tensors[key].read())):
            raise UserError(f"{key} has NaN or infinity once merged: train at a lower --lr")
        if floats.dtype.name == kinds[key]:
            return floats
        rows = to_tensor(floats).float().reshape(len(floats), -1)
        return to_array(rows if kinds[key] == "float32" else _narrowed(rows, dtype, generator))

    described = {key: (kinds[key], tensor.shape) for key, tensor in tensors.items()}
    write_one_by_one(folder / "model.safetensors", described, read)
    dropped = ("quantization_config", "torch_dtype")
    config = {key: value for key, value in source.config.items() if key not in dropped} | settings
    config |= {"dtype": name, "tie_word_embeddings": "lm_head.weight" not in tensors}
    with writing(path := folder / "config.json"):
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _narrowed(rows: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """At random: to the nearest, each small change would be lost."""
    result, most = torch.empty_like(rows, dtype=dtype), torch.finfo(dtype).max
    for tile in tiles_of(*rows.shape):
        noise = torch.randint(2**16, rows[tile].shape, generator=generator, dtype=torch.int32)
        result[tile] = round_stochastically(rows[tile].clamp(-most, most), dtype, noise)
    return result
