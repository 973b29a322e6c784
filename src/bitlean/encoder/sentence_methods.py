"""The methods of a SentenceTransformer that its evaluators, LangChain and LlamaIndex call."""

from typing import TYPE_CHECKING, Any

from bitlean.encoder.pipeline import Pipeline
from bitlean.encoder.texts import check_count, checked_texts
from bitlean.torch_edge import torch_side

if TYPE_CHECKING:
    from torch import Tensor


class _NoModelCard:
    def set_evaluation_metrics(self, *results: Any, **named: Any) -> None:
        """Evaluators report here for a model card, which an Encoder does not write."""


class SentenceMethods:
    pipeline: Pipeline
    progress: bool | None
    similarity_fn_name: str
    model_card_data = _NoModelCard()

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
        recipe = self.pipeline.metadata.recipe
        if prompt_name == "text" and "text" not in recipe.prompts:  # LlamaIndex's word
            prompt_name = "document"
        chosen = recipe.prompt(prompt_name if prompt is None else None, prompt)
        progress = self.progress if show_progress_bar is None else show_progress_bar
        reader = self.pipeline.embedding_reader(chosen, progress, task)
        vectors: Any = self.pipeline.embedder.dense(
            reader,
            checked_texts(inputs),
            truncate_dim,
            unit_before_cut=True,
            unit_after_cut=normalize_embeddings,
            batch_size=batch_size,
        )
        reader.warn()
        if convert_to_tensor or not convert_to_numpy:
            vectors = torch_side("a call that returns a Tensor").as_tensor(vectors)
            vectors = vectors if convert_to_tensor else list(vectors)
        return vectors[0] if isinstance(inputs, str) else vectors

    def encode_query(self, inputs: Any, prompt_name: str | None = None, **options: Any) -> Any:
        """`encode`, with the model's prompt and length for queries."""
        return self.encode(inputs, prompt_name or "query", task="query", **options)

    def encode_document(self, inputs: Any, prompt_name: str | None = None, **options: Any) -> Any:
        """`encode`, with the model's prompt and length for documents."""
        return self.encode(inputs, prompt_name or "document", task="document", **options)

    def similarity(self, embeddings1: Any, embeddings2: Any) -> "Tensor":
        """Return each of the first against each of the second, by `similarity_fn_name`."""
        return self._similarity(embeddings1, embeddings2, pairwise=False)

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any) -> "Tensor":
        """Return each of the first against the second's of the same index."""
        return self._similarity(embeddings1, embeddings2, pairwise=True)

    def _similarity(self, first: Any, second: Any, pairwise: bool) -> "Tensor":
        torch = torch_side("similarity, which returns a Tensor,")
        scores: Tensor = torch.similarity(self.similarity_fn_name, first, second, pairwise)
        return scores
