"""Random bits that depend on nothing but their arguments, and rounding with them."""

import torch
from torch import Tensor

_MASK = 0xFFFFFFFF
_STRIDE, _SEED_STRIDE, _MIXER = 0x61C88647, 0x85EBCA77, 0x2C1B3C6D
# The upper half advances by the golden ratio and the lower by the root of two. An element's draws
# are then spread evenly over the steps, and less error builds up than with independent ones.
_PHASE_PER_STEP = 0x9E376A09

NEAREST = 0x80008000
"""In place of random bits, this rounds state to the nearest code."""


def noise_phase(step: int) -> int:
    return step * _PHASE_PER_STEP & _MASK


def noise_like(tensor: Tensor, seed: int, step: int) -> Tensor:
    """Return 32 random bits for each element, as int64."""
    index = torch.arange(tensor.numel(), device=tensor.device) & _MASK
    counter = (index * _STRIDE + (seed * _SEED_STRIDE & _MASK)) & _MASK
    mixed = (counter ^ (counter >> 15)) * _MIXER
    return ((mixed + noise_phase(step)) & _MASK).view(tensor.shape)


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
