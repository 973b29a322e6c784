"""Writing a language model as a GGUF file, with a Modelfile for Ollama."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bitlean.checkpoints.gguf import architectures
from bitlean.checkpoints.gguf.architectures import ROPE_DIVISORS, Piece
from bitlean.checkpoints.gguf.blocks import NUMBER_OF_KIND, to_blocks
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.tensors import LazyTensor
from bitlean.convert import gguf_tokenizer
from bitlean.convert.modelfile import modelfile
from bitlean.engine.floats import floats_of
from bitlean.engine.importance import importances
from bitlean.engine.rounding import quantized, table_scheme
from bitlean.errors import UserError
from bitlean.files.atomic import replacing
from bitlean.formats.floats import Array, Floats, converted, is_finite
from bitlean.formats.layouts import GROUP
from bitlean.formats.quantized import Quantized, Weight

Fitted = dict[str, list[Quantized]]  # by their entries' names, in the pieces that transformers has

_FILE_TYPES = {"float16": 1, "q4_0": 2, "q8_0": 7, "int4": 25}


def modelfile_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}.Modelfile")


def export(source: Source, path: Path, scheme: str, calibrate: Callable[[], Fitted]) -> None:
    """`scheme` may be "float16". `calibrate` is slow, so it is called after all checks."""
    spec = source.spec
    keys, divisors = architectures.keys_of(source.config, spec)
    keys |= {"general.file_type": _FILE_TYPES[scheme], "general.quantization_version": 2}
    keys |= gguf_tokenizer.keys_of(source.tokenization, spec.vocabulary)
    recipe = modelfile(path.name, source.tokenization)
    *pieces, head = architectures.pieces_of(spec, keys["general.architecture"])
    if has_own_head := bool(source.pieces(head.entry)):
        pieces.append(head)

    def kind_of(piece: Piece) -> str:
        if len(piece.shape) == 1:
            return "float32"
        if scheme == "float16" or piece.shape[1] % GROUP:
            return "float16"
        gives_logits = piece is (head if has_own_head else pieces[0])
        return table_scheme(scheme, spec.hidden) if gives_logits else scheme

    def weights(fitted: Fitted) -> Iterator[Weight]:
        stored: list[Any] = []
        importance = {} if fitted else importances(source, scheme)
        for piece, kind in kinds:
            if not stored:  # else it is a further piece of the same entry
                is_fitted = kind == scheme and piece.entry.name in fitted
                stored = fitted.pop(piece.entry.name) if is_fitted else source.pieces(piece.entry)
            yield _as_kind(source, piece, stored.pop(0), kind, importance)

    kinds = [(piece, kind_of(piece)) for piece in pieces]
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(modelfile_path(path)) as written_recipe, replacing(path) as written:
        written_recipe.write_text(recipe, "utf-8")
        _write(written, keys, kinds, weights(calibrate()), divisors)


def _as_kind(
    source: Source,
    piece: Piece,
    stored: Quantized | LazyTensor,
    kind: str,
    importance: dict[str, Floats],
) -> Weight:
    if isinstance(stored, Quantized):
        return stored
    if stored.is_quantized and stored.kind == kind:
        return stored.read()
    floats = floats_of(source, piece.entry, [stored])
    if kind not in ("float16", "float32"):
        return quantized(floats, kind, importance=importance.get(piece.entry.name))
    if not is_finite(floats := converted(floats, kind)):
        raise UserError(f"{piece.key} is too large for float16: choose q8_0")
    return floats


def _write(
    path: Path,
    keys: dict[str, Any],
    kinds: list[tuple[Piece, str]],
    weights: Iterator[Weight],
    divisors: Array | None,
) -> None:
    """`weights` come one at a time, each of its piece's kind."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in keys.items():
        if key != "general.architecture":
            adders[type(value)](key, value)
    for piece, kind in kinds:
        number = gguf.GGMLQuantizationType(NUMBER_OF_KIND[kind])
        size = int(np.prod(gguf.quant_shape_to_byte_shape(piece.shape, number)))
        writer.add_tensor_info(piece.name, piece.shape, np.dtype(np.float32), size, number)
    if divisors is not None:
        writer.add_tensor_info(ROPE_DIVISORS, divisors.shape, np.dtype(np.float32), divisors.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for (piece, _), weight in zip(kinds, weights, strict=True):
            rows, order = (
                to_blocks(weight) if isinstance(weight, Quantized) else weight,
                piece.order(),
            )
            writer.write_tensor_data(rows if order is None else rows[order])
        if divisors is not None:
            writer.write_tensor_data(divisors)
    finally:
        writer.close()
