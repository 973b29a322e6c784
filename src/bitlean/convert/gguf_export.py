"""Writing a language model as a GGUF file, with a Modelfile for Ollama."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bitlean.checkpoints.gguf.blocks import NUMBER_OF_KIND, to_blocks
from bitlean.checkpoints.gguf.pieces import Piece, pieces_of
from bitlean.checkpoints.rounding import quantized, table_scheme
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.tensors import LazyTensor
from bitlean.convert import gguf_keys, gguf_tokenizer
from bitlean.convert.modelfile import modelfile
from bitlean.engine.floats import floats_of
from bitlean.engine.importance import importances
from bitlean.errors import UserError
from bitlean.files.atomic import replacing
from bitlean.formats.floats import Array, Floats, converted, is_finite
from bitlean.formats.layouts import GROUP
from bitlean.formats.quantized import Quantized
from bitlean.models.layout import Entry

Fitted = dict[str, list[Quantized]]  # by their entries' names, in the pieces that transformers has

_FILE_TYPES = {"float16": 1, "q4_0": 2, "q8_0": 7, "int4": 25}


def modelfile_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}.Modelfile")


def export(source: Source, path: Path, scheme: str, calibrate: Callable[[], Fitted]) -> None:
    """`scheme` may be "float16". `calibrate` is slow, so it is called after all checks."""
    spec = source.spec
    keys, ropes = gguf_keys.describe(source.config, spec)
    keys |= {"general.file_type": _FILE_TYPES[scheme], "general.quantization_version": 2}
    keys |= gguf_tokenizer.keys_of(source.tokenization, spec.vocabulary)
    recipe = modelfile(path.name, source.tokenization)
    *entries, head = pieces_of(spec, keys["general.architecture"])
    # llama.cpp ties no head to the table of words in gpt-oss.
    if has_own_head := bool(source.pieces(head[0].entry)) or "gpt-oss" in keys.values():
        entries.append(head)

    def stored_of(entry: Entry) -> list[LazyTensor]:
        return source.pieces(entry) or source.pieces(entries[0][0].entry)

    def kind_of(piece: Piece) -> str:
        entry, heads = piece.entry, piece.head_order
        if len(entry.shape) == 1 or entry.module.role in ("exact", "taps"):
            return "float32"
        if stored_of(entry)[0].kind == "mxfp4":  # which the model was trained to
            return "mxfp4"
        if scheme == "float16" or entry.shape[1] // (1 if heads is None else len(heads)) % GROUP:
            return "float16"
        gives_logits = piece is (head if has_own_head else entries[0])[0]
        return table_scheme(scheme, spec.hidden) if gives_logits else scheme

    def tensors(fitted: Fitted) -> Iterator[Array]:
        importance = {} if fitted and not has_experts else importances(source, scheme)
        for pieces, kind in kinds:
            entry = pieces[0].entry
            is_fitted = kind == scheme and entry.name in fitted
            stored: Any = fitted.pop(entry.name) if is_fitted else stored_of(entry)
            parts = [_rows(source, entry, one, kind, importance.get(entry.name)) for one in stored]
            rows = np.concatenate(parts) if parts[1:] else parts[0]
            yield from (_in_files_order(piece, rows[piece.rows]) for piece in pieces)

    kinds = [(pieces, kind_of(pieces[0])) for pieces in entries]
    has_experts = any(pieces[0].entry.module.role == "experts" for pieces in entries)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(modelfile_path(path)) as written_recipe, replacing(path) as written:
        written_recipe.write_text(recipe, "utf-8")
        listed = [(piece, kind) for pieces, kind in kinds for piece in pieces]
        _write(written, keys, listed, tensors(calibrate()), ropes)


def _rows(
    source: Source,
    entry: Entry,
    stored: Quantized | LazyTensor,
    kind: str,
    importance: Floats | None,
) -> Array:
    """Of a piece of the entry, in that kind: as floats, or as the bytes of each row."""
    if isinstance(stored, LazyTensor) and stored.is_quantized and stored.kind == kind:
        weight = stored.read()
        stored = weight if isinstance(weight, Quantized) else stored
    if isinstance(stored, Quantized):
        return to_blocks(stored)
    floats = floats_of(source, entry, [stored])
    if kind not in ("float16", "float32"):
        return to_blocks(quantized(floats, kind, importance=importance))
    if not is_finite(floats := converted(floats, kind)):
        raise UserError(f"{entry.module.sources[0][0]} is too large for float16: choose q8_0")
    return floats


def _in_files_order(piece: Piece, rows: Array) -> Array:
    if piece.order is not None:
        rows = rows[piece.order]
    if piece.head_order is not None:
        rows = rows.reshape(len(rows), len(piece.head_order), -1)[:, piece.head_order]
    return np.ascontiguousarray(-np.exp(rows) if piece.is_negated_exponential else rows)


def _write(
    path: Path,
    keys: dict[str, Any],
    kinds: list[tuple[Piece, str]],
    tensors: Iterator[Array],
    ropes: dict[str, Array],
) -> None:
    """`tensors` come one at a time, each of its piece's kind."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array, np.int32: writer.add_int32}
    for key, value in keys.items():
        if key != "general.architecture":
            adders[type(value)](key, value)
    for piece, kind in kinds:
        number = gguf.GGMLQuantizationType(NUMBER_OF_KIND[kind])
        size = int(np.prod(gguf.quant_shape_to_byte_shape(piece.shape, number)))
        writer.add_tensor_info(piece.name, piece.shape, np.dtype(np.float32), size, number)
    for name, floats in ropes.items():
        writer.add_tensor_info(name, floats.shape, np.dtype(np.float32), floats.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in chain(tensors, ropes.values()):
            writer.write_tensor_data(tensor)
    finally:
        writer.close()
