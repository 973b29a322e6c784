"""The methods of a SentenceTransformer that its evaluators, LangChain and LlamaIndex call."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlean.encoder.metadata import Metadata
from bitlean.encoder.texts import Reader, check_count, checked_texts
from bitlean.encoder.vectors import Embedder

_DISTANCES = {"euclidean": 2, "manhattan": 1}


class _NoModelCard:
    def set_evaluation_metrics(self, *results: Any, **named: Any) -> None:
        """Evaluators report here for a model card, which an Encoder does not write."""


class SentenceMethods(ABC):
    _metadata: Metadata
    _embedder: Embedder
    similarity_fn_name: str
    model_card_data = _NoModelCard()

    @abstractmethod
    def _embedding_reader(self, prompt: str, task: str | None = None) -> Reader: ...

    def encode(
        self,
        inputs: Any,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        *,
        precision: str | None = "float32",
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        task: str | None = None,
    ) -> Any:
        """Return what SentenceTransformer's does. `batch_size` only caps the token budget."""
        if precision not in (None, "float32"):
            raise ValueError(
                f"precision must be 'float32', not {precision!r}: round the result with "
                "sentence_transformers.quantize_embeddings"
            )
        check_count("batch_size", batch_size)
        check_count("truncate_dim", truncate_dim)
        recipe = self._metadata.recipe
        if prompt_name == "text" and "text" not in recipe.prompts:  # LlamaIndex's word
            prompt_name = "document"
        chosen = recipe.prompt(prompt_name if prompt is None else None, prompt)
        reader = self._embedding_reader(chosen, task)
        if show_progress_bar is not None:
            reader.progress = show_progress_bar
        vectors: Any = self._embedder.dense(
            reader,
            checked_texts(inputs),
            truncate_dim,
            unit_before_cut=True,
            unit_after_cut=normalize_embeddings,
            batch_size=batch_size,
        )
        reader.warn()
        if convert_to_tensor or not convert_to_numpy:
            vectors = torch.from_numpy(vectors)
            vectors = vectors if convert_to_tensor else list(vectors)
        return vectors[0] if isinstance(inputs, str) else vectors

    def encode_query(self, inputs: Any, prompt_name: str | None = None, **options: Any) -> Any:
        """`encode`, with the model's prompt and length for queries."""
        return self.encode(inputs, prompt_name or "query", task="query", **options)

    def encode_document(self, inputs: Any, prompt_name: str | None = None, **options: Any) -> Any:
        """`encode`, with the model's prompt and length for documents."""
        return self.encode(inputs, prompt_name or "document", task="document", **options)

    def similarity(self, embeddings1: Any, embeddings2: Any) -> Tensor:
        """Return each of the first against each of the second, by `similarity_fn_name`."""
        first, second = self._compared(embeddings1), self._compared(embeddings2)
        if norm := _DISTANCES.get(self.similarity_fn_name):
            return -torch.cdist(first, second, p=norm)
        return first @ second.T

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any) -> Tensor:
        """Return each of the first against the second's of the same index."""
        first, second = self._compared(embeddings1), self._compared(embeddings2)
        if norm := _DISTANCES.get(self.similarity_fn_name):
            return -torch.pairwise_distance(first, second, p=norm, eps=0)
        return (first * second).sum(dim=-1)

    def _compared(self, vectors: Any) -> Tensor:
        if (name := self.similarity_fn_name) not in (names := ("cosine", "dot", *_DISTANCES)):
            raise ValueError(f"similarity_fn_name must be one of {names}, not {name!r}")
        if not isinstance(vectors, Tensor):
            vectors = torch.tensor(np.asarray(vectors))
        rows: Tensor = torch.atleast_2d(vectors).float()
        return torch.nn.functional.normalize(rows, dim=-1) if name == "cosine" else rows
