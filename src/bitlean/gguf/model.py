"""A language model in a GGUF file, read and written under transformers' names."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.backends.transformer import Weight
from bitlean.convert.files import CheckpointError, LazyCheckpoint
from bitlean.gguf.architectures import ROPE_DIVISORS, Piece, config_of, pieces_of
from bitlean.gguf.blocks import SCHEME_OF, TYPE_OF, to_blocks
from bitlean.gguf.file import File
from bitlean.gguf.tokenizer import tokenization_of
from bitlean.models import spec_of
from bitlean.runtime.tokenization import Tokenization


def read_model(path: Path) -> tuple[dict[str, Any], LazyCheckpoint, Tokenization]:
    """Return its config, its tensors and its tokenizer."""
    file = File(path)
    try:
        return _read(file)
    except CheckpointError:
        raise
    except NotImplementedError as error:
        raise NotImplementedError(f"cannot use {path}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"cannot use {path}: {cause}. Fetch it again") from None


def _read(file: File) -> tuple[dict[str, Any], LazyCheckpoint, Tokenization]:
    keys, unread = file.keys, dict(file.stored)
    if keys.get("split.count", 1) > 1:
        raise NotImplementedError("it is one of several parts: join them with llama-gguf-split")
    if keys.get("general.type", "model") != "model":
        raise NotImplementedError(f"its type is {keys['general.type']!r}: give a model's file")
    divisors = file.tensor(ROPE_DIVISORS) if unread.pop(ROPE_DIVISORS, None) else None
    words = unread["token_embd.weight"].shape[0] if "token_embd.weight" in unread else 1
    spec = spec_of(config := config_of(keys, unread, words, divisors))

    def read(piece: Piece) -> Tensor:
        tensor = file.tensor(piece.name, None if piece.order is None else piece.order.argsort())
        is_offset = spec.norm_offset and piece.entry.module.role == "norm"
        return tensor.float() - spec.norm_offset if is_offset else tensor

    readers: dict[str, Any] = {}
    for piece in pieces_of(spec, keys["general.architecture"]):
        if piece.name == "output.weight" and config["tie_word_embeddings"]:
            continue
        if (shape := unread.pop(piece.name).shape) != piece.shape:
            raise ValueError(f"{piece.name} is {shape}, where its keys call for {piece.shape}")
        readers[piece.key] = partial(read, piece)
    if unread:
        raise NotImplementedError(
            f"bitlean has no use for its {min(unread)}: run it with llama.cpp"
        )
    is_quantized = any(stored.kind in SCHEME_OF for stored in file.stored.values())
    return config, LazyCheckpoint(readers, file.path, is_quantized), tokenization_of(keys)


def write_model(
    path: Path,
    keys: dict[str, Any],
    schemes: list[tuple[Piece, str]],
    weights: Iterable[Weight],
    divisors: Tensor | None,
) -> None:
    """`weights` come one at a time, each in its piece's scheme, which may be "f16" or "f32"."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in keys.items():
        if key != "general.architecture":
            adders[type(value)](key, value)
    for piece, scheme in schemes:
        kind = gguf.GGMLQuantizationType[TYPE_OF.get(scheme, scheme.upper())]
        size = int(np.prod(gguf.quant_shape_to_byte_shape(piece.shape, kind)))
        writer.add_tensor_info(piece.name, piece.shape, np.dtype(np.float32), size, kind)
    if divisors is not None:
        writer.add_tensor_info(ROPE_DIVISORS, divisors.shape, np.dtype(np.float32), divisors.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for (piece, _), weight in zip(schemes, weights, strict=True):
            rows = torch.arange(piece.shape[0]) if piece.order is None else piece.order
            data = to_blocks(weight, rows) if isinstance(weight, Matrix) else weight[rows]
            writer.write_tensor_data(data.numpy())
        if divisors is not None:
            writer.write_tensor_data(divisors.numpy())
    finally:
        writer.close()
