"""A loaded model: it checks sequences of token ids, batches them, and runs its engine and head."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlean.backends import gpu
from bitlean.backends.cpu.encoder import NativeEngine
from bitlean.backends.cpu.library import kernels_in_use
from bitlean.backends.encoder import Architecture, Batch, Engine, Floats, Weight
from bitlean.backends.reference.encoder import ReferenceEngine
from bitlean.encoder.config import DTYPES, BERTConfig
from bitlean.encoder.folders import ACTIVATION_NAMES
from bitlean.encoder.layout import modules_of
from bitlean.encoder.ranks import Ranks
from bitlean.encoder.scores import tanh
from bitlean.encoder.tokenizer import Sequence

Numbers = NDArray[np.int64]


class Network:
    def __init__(
        self,
        config: BERTConfig,
        body: dict[str, Weight],
        head: dict[str, Tensor],
        device: torch.device,
        dtype: torch.dtype | None,
        ranks: Ranks | None,
        token_budget: int,
    ) -> None:
        self._ranks, self._token_budget, self._head_weights = ranks, token_budget, head
        # Copied, since `config` is the user's to change and native code trusts these.
        self._limits = (
            config.vocab_size or 0,
            config.max_position_embeddings or 0,
            config.type_vocab_size,
        )
        self._padding_id = (config.pad_token_id or 0) if config.is_roberta else None
        self.max_length = self._limits[1] - (
            0 if self._padding_id is None else self._padding_id + 1
        )

        architecture = Architecture(
            config.hidden_size,
            config.num_attention_heads // config.mapping.tp_size,
            config.head_size,
            config.num_hidden_layers,
            ACTIVATION_NAMES[config.hidden_act],
            config.norm_epsilon,
            config.mapping.rank,
            ranks.sum if ranks else None,
        )
        self.engine: Engine
        dtype = dtype or (torch.float32 if device.type == "cpu" else DTYPES[config.dtype])
        if gpu.wants_triton(device):
            from bitlean.backends.gpu_encoder import GpuEngine  # its attention is slow to import

            self.engine = GpuEngine(architecture, body, device, dtype)
        elif device.type == "cpu" and (kernels := kernels_in_use()).library:
            self.engine = NativeEngine(architecture, body, kernels.library, kernels.name)
        else:
            self.engine = ReferenceEngine(architecture, body, device, dtype)
        self._head = [
            self.engine.float_layer(head[f"{module.name}.weight"], head[f"{module.name}.bias"])
            for module in modules_of(config)
            if module.role == "head"
        ]

    def weights(self) -> dict[str, Weight]:
        return self.engine.weights() | self._head_weights

    def logits(self, states: Floats) -> Floats:
        for layer in self._head[:-1]:
            states = tanh(layer(states))
        return self._head[-1](states)

    def batches(self, sequences: Iterable[Sequence]) -> Iterator[Batch]:
        """Pack sequences, in their order, up to the token budget. A longer one goes alone."""
        group: list[Sequence] = []
        tokens = 0
        for sequence in sequences:
            if group and tokens + len(sequence.ids) > self._token_budget:
                yield self._pack(group)
                group, tokens = [], 0
            group.append(sequence)
            tokens += len(sequence.ids)
        if group:
            yield self._pack(group)

    def _pack(self, sequences: list[Sequence]) -> Batch:
        lengths = np.array([len(sequence.ids) for sequence in sequences])
        if not lengths.all():
            raise ValueError(
                "an empty text gives no token, since this tokenizer adds no [CLS]: leave it out"
            )
        starts = np.concatenate([[0], lengths.cumsum()]).astype(np.int64)
        words = np.fromiter(chain.from_iterable(s.ids for s in sequences), np.int64)
        types = np.fromiter(chain.from_iterable(s.types for s in sequences), np.int64)
        if any(sequence.positions is not None for sequence in sequences):
            positions = np.fromiter(
                chain.from_iterable(s.positions or () for s in sequences), np.int64
            )
        else:
            positions = self.positions_of(words, starts)

        kinds = ("token id", "position", "token type")
        for kind, numbers, limit in zip(
            kinds, (words, positions, types), self._limits, strict=True
        ):
            if numbers.min() < 0 or numbers.max() >= limit:
                wrong = numbers.min() if numbers.min() < 0 else numbers.max()
                remedy = (
                    f"cut sequences to {self.max_length} tokens"
                    if kind == "position"
                    else "use the model's own tokenizer"
                )
                raise ValueError(
                    f"{kind} {wrong} lies outside the model's 0 to {limit - 1}: {remedy}"
                )
        return Batch(
            words.astype(np.int32), positions.astype(np.int32), types.astype(np.int32), starts
        )

    def positions_of(self, words: Numbers, starts: Numbers) -> Numbers:
        """RoBERTa counts from after its padding id, and skips padding."""
        lengths = np.diff(starts)
        if self._padding_id is None:
            return np.arange(len(words)) - starts[:-1].repeat(lengths)
        is_token = words != self._padding_id
        counts = np.concatenate([[0], is_token.cumsum()])
        return np.asarray(
            (counts[1:] - counts[starts[:-1]].repeat(lengths)) * is_token + self._padding_id
        )

    def run(self, batch: Batch, poolings: tuple[str, ...] = (), unpooled: int = 0) -> Floats:
        with self._ranks.in_step(batch, (poolings, unpooled)) if self._ranks else nullcontext():
            return self.engine.run(batch, poolings, unpooled)

    def sequence_logits(self, sequences: Iterable[Sequence]) -> Iterator[Floats]:
        """Yield each sequence's."""
        for batch in self.batches(sequences):
            yield from self.logits(self.run(batch, ("cls",)))

    def token_outputs(self, sequences: Iterable[Sequence]) -> Iterator[Floats]:
        """Yield each sequence's rows: logits, or states if there is no head."""
        for batch in self.batches(sequences):
            states = self.run(batch)
            yield from np.split(self.logits(states) if self._head else states, batch.starts[1:-1])
