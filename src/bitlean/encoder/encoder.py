"""The encoder as users call it: each task's arguments and results."""

import os
import warnings
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from bitlean.checkpoints.encoder_folder import OWN_FILE, SavedOptions, write_weights
from bitlean.encoder import ranking, windowed, words
from bitlean.encoder.loading import Loaded, load
from bitlean.encoder.metadata import Metadata
from bitlean.encoder.padded import Output, run_padded
from bitlean.encoder.sentence_methods import SentenceMethods
from bitlean.encoder.texts import Reader, check_count, check_readable, checked_texts, with_progress
from bitlean.engine.default_quant import DEFAULT_QUANT
from bitlean.engine.model import Model
from bitlean.files.hub import HubOptions, transformer_folder
from bitlean.files.new_folder import new_model_folder
from bitlean.formats.floats import Floats
from bitlean.models.config import Config
from bitlean.tensorrt_llm.config import BERTConfig, config_of
from bitlean.tensorrt_llm.mapping import Mapping
from bitlean.tensorrt_llm.quant_config import QuantConfig

if TYPE_CHECKING:
    import torch


class Encoder(SentenceMethods):
    """A transformer that reads texts, for inference. Several threads may call one at once.

    Tasks take a list of texts and give results in its order; a lone text gets a lone result.
    Set `progress` to False for no progress bar, or True for one on every list.
    """

    def __init__(self, loaded: Loaded) -> None:
        """Use `from_pretrained`."""
        self.pipeline, self._mapping, self._quant_config = loaded
        self.quant = self._model.options.scheme
        self.labels = self._metadata.labels
        self.similarity_fn_name = self._metadata.recipe.similarity
        self.progress: bool | None = False if self._mapping.rank else None

    @property
    def _model(self) -> Model:
        return self.pipeline.model

    @property
    def _metadata(self) -> Metadata:
        return self.pipeline.metadata

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        quant: str | QuantConfig | None = DEFAULT_QUANT,
        mapping: Mapping | None = None,
        *,
        device: "torch.device | str" = "cpu",
        dtype: "torch.dtype | None" = None,
        threads: int | None = None,
        max_length: int | None = None,
        token_budget: int = 8192,
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Load a hub model, or a folder of transformers, TensorRT-LLM or `save_pretrained`.

        Args:
            quant: a scheme of `bitlean.quantize`, a QuantConfig, or None for float. A
                folder of `save_pretrained` keeps the scheme that it was saved in. If this is
                left out, ModernBERT stays in float, as does a causal model's qkv layer.
            mapping: for tensor parallelism, on every process that torchrun starts.
            dtype: of the activations on a GPU; by default the config's. A CPU uses float32.
            threads: on a CPU; by default one for each that the process may use.
            max_length: the tokens that are read of a text, if not as many as the model says.
            token_budget: the tokens of one batch. It bounds memory, and changes no result.
            revision, cache_dir, token, local_files_only: for a hub name, as in transformers.
        """
        hub = HubOptions(revision, cache_dir, token, local_files_only)
        return cls(
            load(
                name_or_folder,
                hub,
                quant,
                mapping,
                device,
                dtype,
                threads,
                max_length,
                token_budget,
            )
        )

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `from_pretrained` loads as it is. It replaces an earlier one."""
        if self._mapping.world_size > 1:
            raise ValueError("a rank has only its shard: save from a single process")
        target = Path(folder)
        if (transformer_folder(target) / "config.json").exists() and not (
            target / OWN_FILE
        ).exists():
            raise FileExistsError(
                f"{target} holds another kind of model, which would be lost: choose another folder"
            )
        with new_model_folder(target) as written:
            write_weights(written, self._model.weights())
            quant = (
                self._quant_config if self._quant_config and self._quant_config.quant_algo else None
            )
            self._metadata.write(written, SavedOptions(quant, self.pipeline.max_length))

    @cached_property
    def config(self) -> BERTConfig:
        """The model in TensorRT-LLM's fields."""
        config = config_of(self._metadata.saved_config, self._model.spec)
        config.mapping, config.quantization = self._mapping, self._quant_config or QuantConfig()
        return config

    @property
    def max_length(self) -> int:
        """The tokens that are read of a text at once, special ones included."""
        return self.pipeline.max_length

    def __repr__(self) -> str:
        name = self.config.architecture if self._model.spec.blocks else "StaticModel"
        return f"Encoder({name}, quant={self.quant!r})"

    def __call__(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None
    ) -> Output:
        """Run padded token ids, as a transformers model does."""
        head = None if self._model.head == "lm" else self._model.head
        labels = Config(self._metadata.config).labels
        width = {None: self._model.spec.hidden, "answer": 2}.get(head, labels)
        return run_padded(self._model, head, width, input_ids, attention_mask, token_type_ids)

    def embed(
        self,
        texts: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> Floats:
        """Return a float32 vector for each text, read after a prompt: the model's, or yours.

        Args:
            dimensions: keep only so many, the first, as a Matryoshka model allows.
            normalize: whether the result has length 1. By default, if the model's vectors have.
        """
        embedder = self.pipeline.embedder
        if dimensions is not None:
            check_count("dimensions", dimensions)
            if dimensions > embedder.width:
                raise ValueError(f"this model has {embedder.width} dimensions, not {dimensions}")
            normalize = embedder.normalizes if normalize is None else normalize
        items = checked_texts(texts)
        reader = self.pipeline.embedding_reader(
            self._metadata.recipe.prompt(prompt_name, prompt), self.progress
        )
        vectors = embedder.dense(
            reader,
            items,
            dimensions,
            unit_before_cut=normalize is None,
            unit_after_cut=bool(normalize),
        )
        reader.warn()
        return vectors[0] if isinstance(texts, str) else vectors

    def embed_sparse(
        self, texts: Any, *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Any:
        """Return a SPLADE model's {"indices", "values"} for each text: token ids, and weights."""
        recipe = self._metadata.recipe
        if self._model.head != "lm" or self._metadata.is_causal:
            self.pipeline.refuse("embed_sparse", "ForMaskedLM")
        reader = self.pipeline.embedding_reader(recipe.prompt(prompt_name, prompt), self.progress)
        vectors = self.pipeline.embedder.sparse(reader, checked_texts(texts))
        reader.warn()
        return vectors[0] if isinstance(texts, str) else vectors

    def classify(self, texts: Any) -> Any:
        """Return a Prediction for each text, or for each pair of texts."""
        self.pipeline.require_scores("classify")
        items = checked_texts(texts, pairs=True)
        if isinstance(texts, tuple) and len(items) == 2 and all(isinstance(t, str) for t in items):
            warnings.warn(
                "a tuple of two texts gets two results: write [(query, document)] for a pair, or "
                "a list for two texts",
                stacklevel=2,
            )
        score = self._metadata.label_function()
        logits = self.pipeline.text_logits(
            items, self._metadata.recipe.default_prompt, self.progress
        )
        results = ranking.predictions(logits, self.labels, score)
        return results[0] if isinstance(texts, str) else results

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_k: int | None = None,
        label: str | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> list[ranking.Ranked]:
        """Return each document's index and score, the best first.

        Args:
            label: the one that means relevant, for a model whose labels do not tell.
            prompt: goes before the query, or is a language model's instruction.
        """
        self.pipeline.require_scores("rerank")
        if not isinstance(query, str):
            raise TypeError(f"the query must be a str, not {type(query).__name__}")
        if top_k is not None and top_k < 0:
            raise ValueError(f"top_k must be None, or 0 or more, not {top_k}")
        index, score = ranking.relevant_label(self.labels, label), self._metadata.rerank_function()
        pairs = [(query, text) for text in checked_texts(documents)]
        logits = self.pipeline.text_logits(
            pairs, self._metadata.recipe.prompt(prompt_name, prompt), self.progress
        )
        return ranking.ranked(logits, index, score, top_k)

    def tag(self, texts: Any) -> Any:
        """Return each text's entities, with `text[start:end]` as their text."""
        if self._model.head != "token":
            self.pipeline.refuse("tag", "ForTokenClassification")
        reader, items = (
            Reader(self._metadata.tokenizer, self.pipeline.max_length),
            checked_texts(texts),
        )
        check_readable(items)
        cut = words.cut_for(self._metadata.config, reader.tokenizer.split_with_offsets)
        read = partial(windowed.for_entities, reader, cut, self.labels)
        found = windowed.results(self._model, items, read)
        results = list(with_progress(found, len(items), self.progress))
        return results[0] if isinstance(texts, str) else results

    def answer(self, question: Any, context: Any, *, max_answer_tokens: int = 30) -> Any:
        """Return the likeliest Answer in the context. Either argument may be a list, or both."""
        if self._model.head != "answer":
            self.pipeline.refuse("answer", "ForQuestionAnswering")
        if max_answer_tokens < 1:
            raise ValueError(f"max_answer_tokens must be 1 or more, not {max_answer_tokens}")
        questions, contexts = checked_texts(question), checked_texts(context)
        if isinstance(question, str):
            questions *= len(contexts)
        elif isinstance(context, str):
            contexts *= len(questions)
        if len(questions) != len(contexts):
            raise ValueError(
                f"there are {len(questions)} questions and {len(contexts)} contexts: give as many "
                "of each"
            )
        check_readable(questions)
        check_readable(contexts)

        reader = Reader(self._metadata.tokenizer, self.pipeline.max_length)
        pairs = list(zip(questions, contexts, strict=True))
        read = partial(windowed.for_answers, reader, max_answer_tokens)
        found = windowed.results(self._model, pairs, read)
        answers = list(with_progress(found, len(pairs), self.progress))
        reader.warn()
        return answers[0] if isinstance(question, str) and isinstance(context, str) else answers
