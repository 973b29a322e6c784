"""Optimizers whose state for CUDA parameters lies in pinned host memory."""

from bitlean.optim.adam import Adam8bit, AdamW8bit, AdamW32bit
from bitlean.optim.lion import Lion8bit


class PagedAdam8bit(Adam8bit):
    """`Adam8bit` with paged state."""

    _always_paged = True


class PagedAdamW8bit(AdamW8bit):
    """`AdamW8bit` with paged state."""

    _always_paged = True


class PagedAdamW32bit(AdamW32bit):
    """`AdamW32bit` with paged state."""

    _always_paged = True


class PagedLion8bit(Lion8bit):
    """`Lion8bit` with paged state."""

    _always_paged = True
