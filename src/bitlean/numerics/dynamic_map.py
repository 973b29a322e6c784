"""bitsandbytes' 8-bit state: value = table[code] * absmax[flat index // block size]."""

import torch
from torch import Tensor

# 256 from bitsandbytes 0.44 on, 2048 before. Neither is stored.
_BLOCK_SIZES = (256, 2048)


def create_dynamic_map(signed: bool = True) -> Tensor:
    """Return the 256 ascending values of bitsandbytes' dynamic 8-bit type, as float32."""
    decades = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2 ** (decade + (not signed)) + 1, dtype=torch.float32)
        decades.append((edges[:-1] + edges[1:]) / 2 * 10 ** (decade - 6))
    positive = torch.cat(decades)
    parts = [positive, positive.new_tensor([0, 1]), *([-positive] if signed else [])]
    return torch.cat(parts).sort().values


def block_size_of(codes: Tensor, absmax: Tensor) -> int:
    """Work out the block size from the number of scales."""
    count, scales = codes.numel(), absmax.numel()
    for size in (*_BLOCK_SIZES, max(count, 1)):
        if -(-count // size) == scales:
            return size
    raise ValueError(
        f"{scales} scales do not fit {count} codes: give one for every 256 codes, one for every "
        "2048, or one in all"
    )


def _spread(absmax: Tensor, block_size: int, like: Tensor) -> Tensor:
    return absmax.flatten().repeat_interleave(block_size)[: like.numel()].view(like.shape)


def block_maxima(values: Tensor, block_size: int) -> Tensor:
    padded = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % block_size))
    return padded.view(-1, block_size).abs().amax(dim=1)


def decode(codes: Tensor, table: Tensor, absmax: Tensor) -> Tensor:
    if codes.dtype is not torch.uint8 or table.shape != (256,):
        raise ValueError(
            f"8-bit state needs uint8 codes and a table of 256 values, not {codes.dtype} and "
            f"shape {tuple(table.shape)}"
        )
    scales = _spread(absmax, block_size_of(codes, absmax), codes)
    return table.float()[codes.long()] * scales.float()


def encode(values: Tensor, table: Tensor, absmax: Tensor) -> Tensor:
    """Round to the nearest value of an ascending table."""
    scales = _spread(absmax, block_size_of(values, absmax), values)
    scaled = torch.where(scales > 0, values / scales, 0.0)
    return torch.bucketize(scaled.contiguous(), (table[:-1] + table[1:]) / 2).to(torch.uint8)
