"""A language model's weights for the engine, one at a time."""

from collections.abc import Iterator

from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.backends.transformer import Weight
from bitlean.decoder.sources import Source
from bitlean.formats.grouped_weights import GroupedFormat
from bitlean.models.layout import Entry, entries_of
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.ops.linear import quantize
from bitlean.runtime.memory import release_freed_memory
from bitlean.runtime.weights import check_finite, joined, quantized

AS_STORED = "as stored"


def floats_of(source: Source, entry: Entry, pieces: list[Tensor] | None = None) -> Tensor:
    tensor = joined(pieces or source.pieces(entry), source.spec, entry)
    check_finite(tensor, entry)
    return tensor


def in_groups(weight: Tensor, scheme: str) -> Matrix:
    return quantize(GroupedFormat(scheme, len(weight), weight.shape[1]), weight)


def head_scheme(scheme: str, hidden: int) -> str:
    """The last layer's errors go straight into the logits. llama.cpp chooses the same."""
    return "q6_k" if scheme in ("int4", "nf4", "fp4", "q4_0") and hidden % 256 == 0 else "q8_0"


def read_weights(source: Source, scheme: str | None) -> Iterator[tuple[str, Weight]]:
    """The largest come first, while there is most room to make them."""
    words, *body, head = entries_of(source.spec)
    yield from _tables(source, words, head, scheme)
    release_freed_memory()
    for entry in body:
        pieces = source.pieces(entry)
        if len(entry.shape) == 1:
            yield entry.name, floats_of(source, entry, pieces)
        elif any(_is_kept(piece, scheme) for piece in pieces):
            for end, piece in zip(("", ".1", ".2"), pieces, strict=False):
                yield entry.name + end, _weight(source, entry, [piece], scheme)
        else:
            yield entry.name, _weight(source, entry, pieces, scheme)


def _tables(
    source: Source, words: Entry, head: Entry, scheme: str | None
) -> Iterator[tuple[str, Weight]]:
    for piece in (own := source.pieces(head)):
        yield "vocabulary.weight", _table(source, head, piece, scheme)
    yield "words.weight", (table := _table(source, words, source.pieces(words)[0], scheme))
    if not own and isinstance(table, Tensor):
        yield "vocabulary.weight", table


def _is_kept(piece: Tensor, scheme: str | None) -> bool:
    return isinstance(piece, QuantizedWeight) and scheme in (AS_STORED, piece.scheme)


def _weight(source: Source, entry: Entry, pieces: list[Tensor], scheme: str | None) -> Weight:
    if isinstance(first := pieces[0], QuantizedWeight) and _is_kept(first, scheme):
        return first.matrix
    floats = floats_of(source, entry, pieces)
    return floats if scheme in (None, AS_STORED) else quantized(floats, str(scheme))


def _table(source: Source, entry: Entry, table: Tensor, scheme: str | None) -> Weight:
    """In groups, one copy serves both to look words up and to multiply."""
    if scheme and isinstance(table, QuantizedWeight) and type(table.matrix.format) is GroupedFormat:
        return table.matrix
    floats = floats_of(source, entry, [table])
    return in_groups(floats, head_scheme(scheme, entry.shape[1])) if scheme else floats
