"""A language model in a GGUF file, under transformers' names."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from bitlean.checkpoints.gguf.architectures import ROPE_DIVISORS, Piece, config_of, pieces_of
from bitlean.checkpoints.gguf.file import GgufFile
from bitlean.checkpoints.gguf.tokenizer import tokenization_of
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.tensors import LazyTensor, Tensors
from bitlean.errors import CheckpointError
from bitlean.formats.quantized import Weight
from bitlean.models import spec_of
from bitlean.models.spec import ModelSpec
from bitlean.text.tokenization import Tokenization


def read_gguf(path: Path) -> Source:
    file = GgufFile(path)

    def read_tokenization() -> Tokenization:
        with _complaints_about(path):
            return tokenization_of(file.keys)

    with _complaints_about(path):
        keys, names = file.keys, file.stored
        if keys.get("split.count", 1) > 1:
            raise NotImplementedError("it is one of several parts: join them with llama-gguf-split")
        if keys.get("general.type", "model") != "model":
            raise NotImplementedError(f"its type is {keys['general.type']!r}: give a model's file")
        divisors = (
            np.asarray(file.tensor(ROPE_DIVISORS), np.float32) if ROPE_DIVISORS in names else None
        )
        words = names["token_embd.weight"].shape[0] if "token_embd.weight" in names else 1
        spec = spec_of(config := config_of(keys, names, words, divisors))
        return Source(path, config, spec, _tensors(file, spec), read_tokenization)


@contextmanager
def _complaints_about(path: Path) -> Iterator[None]:
    """Its keys may have values of any type."""
    try:
        yield
    except CheckpointError:
        raise
    except NotImplementedError as error:
        raise NotImplementedError(f"cannot use {path}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"cannot use {path}: {cause}. Fetch it again") from None


def _tensors(file: GgufFile, spec: ModelSpec) -> Tensors:
    def read(piece: Piece) -> Weight:
        order = piece.order()
        weight = file.tensor(piece.name, None if order is None else order.argsort())
        if spec.norm_offset and piece.entry.module.role == "norm":  # the file has it added
            return np.asarray(weight, np.float32) - np.float32(spec.norm_offset)
        return weight

    unread = {name: stored for name, stored in file.stored.items() if name != ROPE_DIVISORS}
    tensors: Tensors = {}
    for piece in pieces_of(spec, file.keys["general.architecture"]):
        if piece.name == "output.weight" and piece.name not in unread:
            continue  # it is the table of words
        type, shape, *_ = unread.pop(piece.name)
        if shape != piece.shape:
            raise ValueError(f"{piece.name} is {shape}, where its keys call for {piece.shape}")
        tensors[piece.key] = LazyTensor(
            partial(read, piece),
            shape,
            type.kind,
            file.mapped.identity,
            is_quantized=bool(type.read),
        )
    if unread:
        raise NotImplementedError(
            f"bitlean has no use for its {min(unread)}: run it with llama.cpp"
        )
    return tensors
