"""How a tensor is cut into blocks that share a grid."""

import enum
import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_SIZE = 256
# Three bytes of grids over a shorter row would take Adam past 2.1 bytes per parameter.
MIN_ROW_LENGTH = 32


class Storage(enum.IntEnum):
    """How state is held. The numbers are those of the native library."""

    FLOAT = 0
    BLOCKWISE = 1
    TENSORWISE = 2
    NIBBLE_PAIRS = 3  # as BLOCKWISE, with the 4-bit codes of two slots in one byte


class Blocks(NamedTuple):
    """Rows in logical order, each cut into blocks of which only the last may be short."""

    rows: int
    row_length: int
    block_size: int
    grid_shape: tuple[int, ...]

    @property
    def follow_rows(self) -> bool:
        """Whether any slice along dimension 0 is made of whole blocks."""
        return len(self.grid_shape) == 2

    def split(self, tensor: Tensor) -> Tensor:
        """Return [blocks, block_size], with zeros after the end of each row."""
        padding = -self.row_length % self.block_size
        rows = tensor.reshape(self.rows, self.row_length)
        return torch.nn.functional.pad(rows, (0, padding)).reshape(-1, self.block_size)

    def join(self, blocks: Tensor, shape: torch.Size) -> Tensor:
        return blocks.reshape(self.rows, -1)[:, : self.row_length].contiguous().view(shape)


@lru_cache(maxsize=4096)
def blocks_of(shape: torch.Size, storage: Storage) -> Blocks:
    count = math.prod(shape)
    if storage in (Storage.FLOAT, Storage.TENSORWISE):
        return Blocks(1, count, count, ())
    row_length = math.prod(shape[1:])
    if row_length < MIN_ROW_LENGTH:
        return Blocks(1, count, BLOCK_SIZE, (-(-count // BLOCK_SIZE),))
    grid_shape = (shape[0], -(-row_length // BLOCK_SIZE))
    return Blocks(shape[0], row_length, min(BLOCK_SIZE, row_length), grid_shape)
