"""Embeddings whose optimizer state stays in 32 bits."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from bitlean.optim.overrides import suggest_options


class Embedding(nn.Embedding):
    """`torch.nn.Embedding`, starting Xavier-uniform, whose optimizer state stays in 32 bits."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        _freeze: bool = False,
    ) -> None:
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            sparse,
            _weight,
            _freeze,
            device,
            dtype,
        )

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        self._fill_padding_idx_with_zero()

    # The override follows the module at every step. It is also put on each new weight at once, by
    # the three methods below, since an optimizer can outlive the module.
    def _ask_for_32_bits(self) -> None:
        suggest_options(self, "weight", {"optim_bits": 32})

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._ask_for_32_bits()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._ask_for_32_bits()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._ask_for_32_bits()


class StableEmbedding(Embedding):
    """`Embedding`, then a LayerNorm `norm` in the default dtype, and back to the weight's dtype."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        _freeze: bool = False,
    ) -> None:
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            sparse,
            _weight,
            device,
            dtype,
            _freeze=_freeze,
        )
        self.norm = nn.LayerNorm(embedding_dim, device=self.weight.device)

    def forward(self, input: Tensor) -> Tensor:
        # Not super().forward, which TorchScript cannot follow.
        vectors = nn.functional.embedding(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )
        normalized: Tensor = self.norm(vectors.to(self.norm.weight.dtype))
        return normalized.to(vectors.dtype)
