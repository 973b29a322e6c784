"""The encoder's forward pass in plain PyTorch."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitlean.backends.encoder import EMBEDDING_NORM, TABLES, Architecture, Batch, Floats, Weight
from bitlean.backends.matrix import Matrix
from bitlean.backends.reference.linear import linear
from bitlean.backends.uploads import upload

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


class ReferenceEngine:
    def __init__(
        self,
        architecture: Architecture,
        weights: dict[str, Weight],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._architecture, self._device, self._dtype = architecture, device, dtype
        self._floats: dict[str, Tensor] = {}
        self._matrices: dict[str, Matrix] = {}
        for name, weight in weights.items():
            if isinstance(weight, Matrix):
                parts = {key: part.to(device, copy=True) for key, part in weight.parts.items()}
                self._matrices[name] = weight._replace(parts=parts)
            else:
                is_small_table = name.startswith(TABLES) and weight.itemsize <= dtype.itemsize
                kept = weight.dtype if is_small_table else dtype
                self._floats[name] = weight.to(device, kept, copy=True)

    def weights(self) -> dict[str, Weight]:
        return {**self._floats, **self._matrices}

    def float_layer(self, weight: Tensor, bias: Tensor | None) -> Callable[[Floats], Floats]:
        matrix, offset = weight.float().numpy().T, 0 if bias is None else bias.float().numpy()
        return lambda rows: rows @ matrix + offset

    @torch.no_grad()
    def run(self, batch: Batch, poolings: tuple[str, ...] = (), unpooled: int = 0) -> Floats:
        with torch.autocast(self._device.type, enabled=False):
            states = self._states(batch).float()
        if poolings:
            states = torch.cat(
                [self._pooled(name, states, batch, unpooled) for name in poolings], 1
            )
        return states.cpu().numpy()

    def _pooled(self, name: str, states: Tensor, batch: Batch, unpooled: int) -> Tensor:
        sequences = states.split(np.diff(batch.starts).tolist())
        return torch.stack([_pool(name, rows, unpooled) for rows in sequences])

    def _states(self, batch: Batch) -> Tensor:
        *indices, starts = (upload(numbers, np.int32, self._device) for numbers in batch)
        words, positions, types = (
            self._floats[f"{table}.weight"][index].to(self._dtype)
            for table, index in zip(TABLES, indices, strict=True)
        )
        hidden = self._norm(EMBEDDING_NORM, words + types + positions)
        for layer in (f"layers.{index}" for index in range(self._architecture.layers)):
            qkv = self._linear(f"{layer}.attention.qkv", hidden)
            context = self._attention(qkv, batch, starts)
            hidden = self._add_product(f"{layer}.attention.dense", context, hidden)
            hidden = self._norm(f"{layer}.input_layernorm", hidden)
            activate = _ACTIVATIONS[self._architecture.activation]
            inner = activate(self._linear(f"{layer}.mlp.fc", hidden))
            hidden = self._add_product(f"{layer}.mlp.proj", inner, hidden)
            hidden = self._norm(f"{layer}.post_layernorm", hidden)
        return hidden

    def _linear(self, name: str, rows: Tensor, with_bias: bool = True) -> Tensor:
        bias = self._floats[f"{name}.bias"] if with_bias else None
        if matrix := self._matrices.get(f"{name}.weight"):
            return self._product(rows, matrix, bias)
        return functional.linear(rows, self._floats[f"{name}.weight"], bias)

    def _product(self, rows: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        return linear(rows, matrix, bias)

    def _add_product(self, name: str, rows: Tensor, residual: Tensor) -> Tensor:
        """Each rank has a part of the product; the first adds the bias and the residual."""
        is_first = self._architecture.rank == 0
        total = self._linear(name, rows, with_bias=is_first)
        if is_first:
            total += residual
        if self._architecture.sum_over_ranks:
            self._architecture.sum_over_ranks(total)
        return total

    def _norm(self, name: str, rows: Tensor) -> Tensor:
        gain, bias = self._floats[f"{name}.weight"], self._floats[f"{name}.bias"]
        return functional.layer_norm(rows, gain.shape, gain, bias, self._architecture.epsilon)

    def _attention(self, qkv: Tensor, batch: Batch, starts: Tensor) -> Tensor:
        """`starts` is the batch's, on the device."""
        return torch.cat([self._attend(rows) for rows in qkv.split(np.diff(batch.starts).tolist())])

    def _attend(self, qkv: Tensor) -> Tensor:
        by_head = qkv.view(1, len(qkv), 3, self._architecture.heads, -1).permute(2, 0, 3, 1, 4)
        context = functional.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2])
        return context[0].transpose(0, 1).flatten(1)


def _pool(name: str, rows: Tensor, unpooled: int) -> Tensor:
    first = min(unpooled, len(rows) - 1)
    weights = torch.arange(first + 1, len(rows) + 1, device=rows.device, dtype=rows.dtype)
    rows = rows[first:]
    poolings: dict[str, Callable[[], Tensor]] = {
        "cls": lambda: rows[0],
        "max": lambda: rows.amax(0),
        "mean": lambda: rows.mean(0),
        "mean_sqrt_len_tokens": lambda: rows.sum(0) / len(rows) ** 0.5,
        "weightedmean": lambda: (weights[:, None] * rows).sum(0) / weights.sum(),
        "lasttoken": lambda: rows[-1],
    }
    return poolings[name]()
