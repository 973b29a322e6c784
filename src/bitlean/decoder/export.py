"""Writing a language model as a GGUF file, with a Modelfile for Ollama."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.backends.transformer import Weight
from bitlean.convert.atomic import replacing
from bitlean.decoder.modelfile import modelfile
from bitlean.decoder.sources import Source
from bitlean.decoder.weights import floats_of, head_scheme, in_groups
from bitlean.errors import UserError
from bitlean.formats.int8_codes import GROUP
from bitlean.gguf import architectures, tokenizer
from bitlean.gguf.model import write_model
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.ops.linear import is_finite

_FILE_TYPES = {"f16": 1, "q4_0": 2, "q8_0": 7, "int4": 25}


def modelfile_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}.Modelfile")


def export(
    source: Source, path: Path, scheme: str, calibrate: Callable[[], dict[str, list[Matrix]]]
) -> None:
    """`calibrate` is slow, and is called once all else has been checked."""
    spec = source.spec
    keys, divisors = architectures.keys_of(source.config, spec)
    keys |= {"general.file_type": _FILE_TYPES[scheme], "general.quantization_version": 2}
    keys |= tokenizer.keys_of(source.tokenization, spec.vocabulary)
    recipe = modelfile(path.name, source.tokenization)
    *pieces, head = architectures.pieces_of(spec, keys["general.architecture"])
    pieces += [head] * bool(source.pieces(head.entry))
    last = pieces[-1] if pieces[-1] is head else pieces[0]

    def scheme_of(piece: architectures.Piece) -> str:
        if len(piece.shape) == 1:
            return "f32"
        if scheme == "f16" or piece.shape[1] % GROUP:
            return "f16"
        return head_scheme(scheme, spec.hidden) if piece is last else scheme

    def weights() -> Iterator[Weight]:
        stored: list[Any] = []
        for piece, own in schemes:
            if not stored:  # else it is a further piece of the same entry
                is_fitted = own == scheme and piece.entry.name in fitted
                stored = fitted.pop(piece.entry.name) if is_fitted else source.pieces(piece.entry)
            yield _in_scheme(source, piece, stored.pop(0), own)

    schemes = [(piece, scheme_of(piece)) for piece in pieces]
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(modelfile_path(path)) as written_recipe, replacing(path) as written:
        fitted = calibrate()
        written_recipe.write_text(recipe, "utf-8")
        write_model(written, keys, schemes, weights(), divisors)


def _in_scheme(source: Source, piece: architectures.Piece, stored: Weight, scheme: str) -> Weight:
    if not isinstance(stored, Tensor):
        return stored
    if isinstance(stored, QuantizedWeight) and stored.scheme == scheme:
        return stored.matrix
    floats = floats_of(source, piece.entry, [stored])
    if scheme not in ("f16", "f32"):
        return in_groups(floats, scheme)
    if not is_finite(floats := floats.to(torch.float16 if scheme == "f16" else torch.float32)):
        raise UserError(f"{piece.key} is too large for float16: choose q8_0")
    return floats
