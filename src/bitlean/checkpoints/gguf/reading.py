"""A language model in a GGUF file, under transformers' names."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.gguf.architectures import config_of
from bitlean.checkpoints.gguf.blocks import BlockType
from bitlean.checkpoints.gguf.file import GgufFile, weight_of
from bitlean.checkpoints.gguf.header import ROPE_TENSORS, Header
from bitlean.checkpoints.gguf.pieces import Piece, pieces_of
from bitlean.checkpoints.gguf.tokenizer import tokenization_of
from bitlean.checkpoints.rounding import quantized
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.tensors import LazyTensor, Tensors
from bitlean.errors import CheckpointError, blaming
from bitlean.formats.floats import Array
from bitlean.formats.quantized import Weight
from bitlean.models import spec_of
from bitlean.models.spec import ModelSpec
from bitlean.text.tokenization import Tokenization

log = logging.getLogger(__name__)

PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")  # in the name of a split file
_MOST_PARTS = 2**10
# Some converters write these as one tensor.
_JOINED = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v"), "attn_qkv"),
    **dict.fromkeys(("attn_qkv", "attn_gate"), "attn_qkv_gate"),
    **dict.fromkeys(("ssm_beta", "ssm_alpha"), "ssm_beta_alpha"),
    **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps"),
}


def read_gguf(path: Path) -> Source:
    files = _parts(path)
    keys, holders = files[0].keys, {name: file for file in files for name in file.stored}

    def read_tokenization() -> Tokenization:
        with _complaints_about(path):
            return tokenization_of(keys)

    with _complaints_about(path):
        if keys.get("general.type", "model") != "model":
            raise NotImplementedError(f"its type is {keys['general.type']!r}: give a model's file")
        ropes = {
            n: np.asarray(holders.pop(n).tensor(n), np.float32)
            for n in ROPE_TENSORS
            if n in holders
        }
        table = "token_embd.weight"
        words = holders[table].stored[table].shape[0] if table in holders else 1
        spec = spec_of(config := config_of(Header(keys, holders, ropes), words))
        architecture = keys["general.architecture"]
        drafting = range(len(spec.blocks), keys[f"{architecture}.block_count"])
        starts = tuple(f"blk.{index}." for index in drafting)
        needed = {name: file for name, file in holders.items() if not name.startswith(starts)}
        tensors = _tensors(needed, spec, architecture)
    types = {stored.type for file in files for stored in file.stored.values()}
    if rounded := sorted(f"{type.name} as {type.kind}" for type in types if type.is_foreign):
        log.warning(
            f"{path.name} has types without a kernel. It runs {', '.join(rounded)}, in more memory."
        )
    return Source(path, config, spec, tensors, read_tokenization)


def _parts(path: Path) -> list[GgufFile]:
    """Whichever of a split file's parts `path` is. The first has the keys."""
    given = GgufFile(path)
    with _complaints_about(path):
        if (count := given.keys.get("split.count", 1)) <= 1:
            return [given]
        if count > _MOST_PARTS or not PART.search(path.name):
            raise NotImplementedError(
                f"it is one of {count:,} parts: keep their names, such as NAME-00001-of-00002.gguf"
            )
        paths = [
            path.with_name(PART.sub(f"-{n + 1:05}-of-{count:05}", path.name)) for n in range(count)
        ]
        if missing := next((part for part in paths if not part.is_file()), None):
            raise FileNotFoundError(
                f"{path} is one of {count} parts, and {missing.name} is not beside it"
            )
        files = [given if part == path else GgufFile(part) for part in paths]
        names = [name for file in files for name in file.stored]
        is_in_order = [file.keys.get("split.no") for file in files] == list(range(count))
        if not is_in_order or len(set(names)) != files[0].keys.get(
            "split.tensors.count", len(names)
        ):
            raise ValueError("its parts do not belong together")
    return files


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


class _Found(NamedTuple):
    """Where a piece is: these rows of a tensor, or of each of its experts."""

    piece: Piece
    file: GgufFile
    name: str
    rows: slice = slice(None)

    @property
    def type(self) -> BlockType:
        return self.file.stored[self.name].type

    @property
    def splits_blocks(self) -> bool:
        """Whether putting its columns in order would."""
        heads = self.piece.head_order
        return heads is not None and self.piece.shape[1] // len(heads) % self.type.weights > 0

    def data(self) -> Array:
        """The bytes of each of its rows, in transformers' order."""
        data, piece = self.file.data(self.name), self.piece
        data = data[:, self.rows] if data.ndim == 3 else data[self.rows]
        data = data.reshape(len(range(piece.entry.shape[0])[piece.rows]), -1)
        data = data if piece.order is None else data[piece.order.argsort()]
        return data if self.splits_blocks else self.with_columns_in_order(data)

    def with_columns_in_order(self, rows: Array) -> Array:
        if (heads := self.piece.head_order) is None:
            return rows
        return rows.reshape(len(rows), len(heads), -1)[:, heads.argsort()].reshape(rows.shape)


def _find(holders: dict[str, GgufFile], piece: Piece) -> _Found:
    name, rows, shape = piece.name, slice(None), piece.shape
    *start, short, kind = name.split(".")
    if (
        name not in holders
        and short in _JOINED
        and (joined := ".".join([*start, _JOINED[short], kind])) in holders
    ):
        name, rows, shape = joined, piece.rows, piece.entry.shape
        if len(piece.shape) == 3:
            count, inner, columns = piece.shape
            rows, shape = (
                slice(inner) if "gate" in short else slice(inner, None),
                (count, 2 * inner, columns),
            )
    # To llama.cpp a vector and a matrix of one row are the same, and its converter writes both.
    allowed = (shape, (1, *shape)) if len(shape) == 1 else (shape,)
    if (stored := holders[name].stored[name].shape) not in allowed:
        raise ValueError(f"{name} is {stored}, where its keys call for {shape}")
    return _Found(piece, holders[name], name, rows)


def _tensors(holders: dict[str, GgufFile], spec: ModelSpec, architecture: str) -> Tensors:
    tensors: Tensors = {}
    unread = set(holders)
    for pieces in pieces_of(spec, architecture):
        if pieces[0].name == "output.weight" and pieces[0].name not in holders:
            continue  # it is the table of words
        entry, found = pieces[0].entry, [_find(holders, piece) for piece in pieces]
        unread -= {one.name for one in found}
        names = entry.module.sources[0]
        groups = [[one] for one in found] if len(names) == len(found) else [found]
        for name, shape, group in zip(names, entry.piece_shapes(len(names)), groups, strict=True):
            key = entry.key_of(name if name == "lm_head" else f"model.{name}")
            type = group[0].type
            is_plain = all(one.type == type and not one.splits_blocks for one in group)
            kind, is_quantized = (type.kind, type.weights > 1) if is_plain else ("q8_0", True)
            read = partial(_read, spec, group, shape) if is_plain else partial(_rounded, group)
            tensors[key] = LazyTensor(
                read, shape, kind, group[0].file.mapped.identity, is_quantized
            )
    if left := sorted(name for name in unread if not _is_spare(name, spec)):
        raise NotImplementedError(f"bitlean has no use for its {left[0]}: run it with llama.cpp")
    return tensors


def _is_spare(name: str, spec: ModelSpec) -> bool:
    """It would make keys or values for a block that reads another's."""
    mixers = enumerate(block.sublayers[0] for block in spec.blocks)
    sharing = (index for index, mixer in mixers if getattr(mixer, "source", None) is not None)
    return any(name.startswith((f"blk.{i}.attn_k", f"blk.{i}.attn_v")) for i in sharing)


def _read(spec: ModelSpec, group: list[_Found], shape: tuple[int, ...]) -> Weight:
    first = group[0]
    with blaming(first.file.path, first.name):
        data = np.concatenate([one.data() for one in group]) if group[1:] else first.data()
        weight = weight_of(first.type, data)
    if first.type.weights > 1:
        return weight
    floats = as_array(weight).reshape(shape)
    if spec.norm_offset and first.piece.entry.module.role == "norm":  # the file has it added
        return floats.astype(np.float32) - np.float32(spec.norm_offset)
    if first.piece.is_negated_exponential:
        with np.errstate(all="ignore"):  # what is not finite is refused later
            return np.asarray(np.log(-floats.astype(np.float32)))
    return floats


def _rounded(group: list[_Found]) -> Weight:
    """For the few matrices whose blocks cannot stay. 8 bits add next to nothing to their error."""
    rows = []
    for one in group:
        with blaming(one.file.path, one.name):
            floats = as_array(weight_of(one.type, one.data()))
        rows.append(one.with_columns_in_order(floats) if one.splits_blocks else floats)
    return quantized(np.concatenate(rows, dtype=np.float32), "q8_0")
