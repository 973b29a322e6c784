"""A folder of model2vec as a Source."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.tensors import LazyTensor, Tensors, read_safetensors, weight_files
from bitlean.errors import blaming
from bitlean.files.json_files import read_json
from bitlean.formats.floats import Floats
from bitlean.models import spec_of
from bitlean.text.tokenization import read_tokenization


def is_static(folder: Path, config: dict[str, Any]) -> bool:
    if "model_type" in config or not (path := folder / "modules.json").is_file():
        return config.get("model_type") == "model2vec"
    return any("StaticEmbedding" in str(module) for module in read_json(path, list)[:1])


def read_static(folder: Path, config: dict[str, Any]) -> Source:
    """Its table gains a last row of zeros, which stands for a text without a known token."""
    stored = read_safetensors(files := weight_files(folder))
    with blaming(files[0]):
        if "embeddings" not in stored or len((table := stored["embeddings"]).shape) != 2:
            raise ValueError("it has no matrix called embeddings")
        words = stored.get("mapping", table).shape[0]
        if any(stored[key].shape != (words,) for key in stored.keys() & {"mapping", "weights"}):
            raise ValueError("its mapping and weights must have one number for each token")
    shape = words + 1, table.shape[1]
    config = config | {"model_type": "model2vec", "vocab_size": shape[0], "hidden_size": shape[1]}
    tensors = {
        "embeddings.weight": LazyTensor(partial(_table, stored), shape, "float32", table.file)
    }
    return Source(
        folder, config, spec_of(config), tensors, partial(read_tokenization, folder, config)
    )


def _table(stored: Tensors) -> Floats:
    arrays = {key: as_array(tensor.read()) for key, tensor in stored.items()}
    rows = arrays["embeddings"]
    if (mapping := arrays.get("mapping")) is not None:
        with blaming(stored["mapping"].file.path):
            if mapping.dtype.kind not in "iu" or not 0 <= mapping.min() <= mapping.max() < len(
                rows
            ):
                raise ValueError("its mapping names rows that it lacks")
        rows = rows[mapping]
    table = np.zeros((len(rows) + 1, rows.shape[1]), np.float32)
    table[:-1] = rows
    if "weights" in arrays:
        table[:-1] *= arrays["weights"][:, None]
    return table
