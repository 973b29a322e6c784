"""A source's tensors as checked floats, joined as the engine holds them."""

import numpy as np

from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.tensors import LazyTensor
from bitlean.errors import CheckpointError
from bitlean.formats.floats import Array, converted, is_finite
from bitlean.models.layout import Entry


def floats_of(
    source: Source, entry: Entry, pieces: list[LazyTensor] | None = None, threads: int | None = None
) -> Array:
    """The entry's pieces, or these of them, joined and checked. It may be a view of its file."""
    pieces = pieces or source.pieces(entry)
    floats = _floats_of_piece(entry, pieces[0], threads)
    if source.norm_offset and entry.module.role == "norm":
        return floats.astype(np.float32) + np.float32(source.norm_offset)
    if len(pieces) == 1:
        return floats
    dtype = floats.dtype if len({piece.kind for piece in pieces}) == 1 else np.float32
    joined, done = np.empty((sum(piece.shape[0] for piece in pieces), *floats.shape[1:]), dtype), 0
    for piece in pieces:  # one at a time, so that memory never holds them all twice
        floats = _floats_of_piece(entry, piece, threads) if done else floats
        joined[done : done + len(floats)] = floats
        done += len(floats)
        del floats
    return joined


def _floats_of_piece(entry: Entry, piece: LazyTensor, threads: int | None) -> Array:
    floats = as_array(piece.read(), threads)
    floats = converted(floats, "float32") if floats.dtype == np.float64 else floats
    if not is_finite(floats):
        raise CheckpointError(
            f"the model has NaN or infinity in {'+'.join(entry.module.sources[0])}.{entry.kind}: "
            "train or fetch it again"
        )
    return floats
