"""Random bits that depend on nothing but their arguments, and rounding with them."""

import torch
from torch import Tensor

from bitlean.numerics.blocks import BLOCK_SIZE

_MASK = 0xFFFFFFFF
_SEED_STRIDE = 0x85EBCA77
# The upper half advances by the golden ratio and the lower by the root of two. An element's draws
# are then spread evenly over the steps, and less error builds up than with independent ones.
_PHASE_PER_STEP = 0x9E376A09

NEAREST = 0x80008000
"""In place of random bits, this rounds state to the nearest code."""


def noise_phase(step: int) -> int:
    return step * _PHASE_PER_STEP & _MASK


def seed_term(seed: int) -> int:
    return seed * _SEED_STRIDE & _MASK


def seed_at(seed: int, offset: int) -> int:
    """The seed that gives a shard the bits of the whole tensor's elements from `offset` on."""
    return seed + offset * pow(_SEED_STRIDE, -1, _MASK + 1) & _MASK


def _hash(words: Tensor) -> Tensor:
    words = (words ^ words >> 16) * 0x61C88647 & _MASK
    words = (words ^ words >> 15) * 0x2C1B3C6D & _MASK
    return words ^ words >> 16


def noise_like(tensor: Tensor, row_length: int, seed: int, step: int) -> Tensor:
    """Return 32 random bits for each element, as int64.

    Each block of a row hashes its first index to a key, which picks a window of one fixed table and
    is added to it. So a kernel needs one hash per block, and one addition per element.
    """
    device = tensor.device
    row_starts = torch.arange(0, tensor.numel(), row_length, device=device)[:, None]
    first_indices = row_starts + torch.arange(0, row_length, BLOCK_SIZE, device=device)
    keys = _hash((first_indices + seed_term(seed)) & _MASK)
    table = _hash(torch.arange(1, 2 * BLOCK_SIZE + 1, device=device))
    windows = table.unfold(0, min(BLOCK_SIZE, row_length), 1)[keys % BLOCK_SIZE]
    noise = (windows + (keys + noise_phase(step))[..., None]) & _MASK
    return noise.flatten(1)[:, :row_length].reshape(tensor.shape)


def bits_of(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def from_bits(bits: Tensor) -> Tensor:
    return bits.to(torch.int32).view(torch.float32)


def round_stochastically(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Round float32 up or down without bias. Subnormal float16 results round to nearest."""
    if dtype is torch.float32:
        return values
    dropped_bits = 16 if dtype is torch.bfloat16 else 13
    addend = (noise & 0xFFFF) >> (16 - dropped_bits)
    rounded = from_bits((bits_of(values) + addend) >> dropped_bits << dropped_bits)
    return torch.where(values.isnan(), values, rounded).to(dtype)


def exact_sqrt(values: Tensor) -> Tensor:
    """The correctly rounded root. torch's float32 root on x86 is often off in the last bit."""
    return values.double().sqrt().float() if values.is_cpu else values.sqrt()
