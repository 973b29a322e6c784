"""A vector for each text, near those of the texts that belong with it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlean.data.dataset import Dataset, Example
from bitlean.data.pairs import read_pairs
from bitlean.encoder import Encoder
from bitlean.encoder.sentence_transformers import VECTOR, SentenceRecipe
from bitlean.errors import UserError, require_hf_extra
from bitlean.files.atomic import writing
from bitlean.training import metrics, processes
from bitlean.training.batches import Batches, generator_for, without_duplicates
from bitlean.training.defaults import Pace
from bitlean.training.metrics import Results
from bitlean.training.options import Options
from bitlean.training.predictors import Stored
from bitlean.training.pretrained import (
    NO_REMOTE_CODE,
    checked_max_length,
    load_pretrained,
    own_max_length,
    quiet_libraries,
)
from bitlean.training.progress import log
from bitlean.training.tasks.retrieval import Chance, query_key, relevance_of
from bitlean.training.tasks.task import Task

_MOST_NEGATIVES = 4  # of a row, in one step
_QUERIES_AT_ONCE = 256
_COSINE_SCALE = 20.0  # the losses' own default; vectors of any length need none


class Embedding(Task):
    read, key = staticmethod(read_pairs), staticmethod(query_key)
    head, peft_type = "", "FEATURE_EXTRACTION"
    decisive, libraries = ("ndcg_at_10", "spearman"), ("sentence_transformers",)
    unit, compares_with_base = "pairs", True
    pace = Pace(epochs=3, rate=1e-3, batch_size=32)

    def __init__(self, options: Options, data: Dataset, checkpoint: Path | None) -> None:
        from sentence_transformers.sentence_transformer import losses
        from sentence_transformers.util import SimilarityFunction

        if options.batch_size == 1 and not data.train[0].texts[2:]:
            raise UserError("a pair is learned against the others of its batch: raise --batch-size")
        super().__init__(options, data, checkpoint)
        self.sentences = _around(self.model, self.pretrained.folder)
        for module in list(self.sentences)[1:]:
            module.requires_grad_(not options.lora)
        self.tokenizer = self.pretrained.tokenizer = self.sentences.tokenizer
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        own_limit = own_max_length(self.pretrained)
        least = self.tokenizer.num_special_tokens_to_add() + 1
        self._limit = checked_max_length(options.max_length, self.pretrained, least)
        self.sentences.max_seq_length = self._limit
        if options.max_length is None and (self.pretrained.folder / "modules.json").is_file():
            self.sentences.max_seq_length = own_limit  # a trained embedder reads as far as it did
        self._is_scored = data.train[0].label is not None
        similarity = self.sentences.similarity_fn_name
        is_unit = similarity == "cosine" or type(self.sentences[-1]).__name__ == "Normalize"
        scale = _COSINE_SCALE if is_unit else 1.0
        if self._is_scored:
            compare = SimilarityFunction.to_similarity_pairwise_fn(similarity)
            loss = losses.CoSENTLoss(self.sentences, scale, compare)
        else:
            compare = SimilarityFunction.to_similarity_fn(similarity)
            loss = losses.MultipleNegativesRankingLoss(self.sentences, scale, compare)
        self._loss = loss.compute_loss_from_embeddings

    def prepare(self, items: list[Example]) -> None:
        self._items = items
        if any(example.texts[2 + _MOST_NEGATIVES :] for example in items):
            log.warning(f"Of a row's negatives, only the first {_MOST_NEGATIVES} are trained on")

    @property
    def size(self) -> int:
        return len(self._items)

    def batches(self, epoch: int) -> Batches:
        generator, size = generator_for(self.options.seed, epoch), self.options.batch_size
        rows = self._items
        # Scored pairs are compared with each other, and not their texts, so those may recur.
        texts = [[i] if self._is_scored else _trained_texts(e) for i, e in enumerate(rows)]
        batches = without_duplicates(texts, size, generator)
        if not (useful := [batch for batch in batches if batch[1:] or rows[batch[0]].texts[2:]]):
            raise UserError("no two pairs have all texts different, so none has a negative")
        return useful

    def forward(self, batch: list[int]) -> Tensor:
        rows = [_trained_texts(self._items[index]) for index in batch]
        documents = [row[1] for row in rows] + [text for row in rows for text in row[2:]]
        queries, others = self._vectors([row[0] for row in rows], documents)
        scores = [self._items[index].label or 0 for index in batch]
        columns = [queries, *filter(len, others.tensor_split([len(rows)]))]
        loss: Tensor = self._loss(columns, torch.tensor(scores, device=queries.device))
        return loss

    def _vectors(self, queries: list[str], documents: list[str]) -> tuple[Tensor, Tensor]:
        """The fused block computes no padding, and one pass makes each gradient once."""
        model, first = self.sentences, self.sentences[0]
        are_alike = model.prompts.get("query") == model.prompts.get("document") and not any(
            getattr(first, f"{task}_length", None) for task in ("query", "document")
        )
        if are_alike and "_bitlean_forward" in vars(self.pretrained.model):
            vectors = self._encode(queries + documents, "document")
            return vectors[: len(queries)], vectors[len(queries) :]
        return self._encode(queries, "query"), self._encode(documents, "document")

    def _encode(self, texts: list[str], task: str) -> Tensor:
        model, device = self.sentences, self.options.device
        saved_limit, model.max_seq_length = model.max_seq_length, self._limit
        features = model.preprocess(texts, prompt=model.prompts.get(task) or None, task=task)
        model.max_seq_length = saved_limit
        features = {n: v.to(device) if isinstance(v, Tensor) else v for n, v in features.items()}
        vectors: Tensor = model(features)["sentence_embedding"]
        return vectors.float()

    def save_model(self, model: Any, folder: Path) -> None:
        with writing(folder / "model.safetensors"):
            _with_body(self.sentences, model).save(str(folder), create_model_card=False)

    def free_model(self) -> None:
        super().free_model()
        self.sentences[0].model = None

    def predictor_of(self, model: Any) -> Any:
        body = model.get_base_model() if hasattr(model, "peft_config") else model
        return _with_body(self.sentences, body).to(self.options.device).eval()

    def saved_host(self, folder: Path) -> Any:
        return _loaded(str(folder), self.options.device)

    def untrained_predictor(self) -> Any:
        if self.options.lora:  # which leaves the modules after the body as they are
            return super().untrained_predictor()
        model = _loaded(self.options.model, self.options.device)
        model.max_seq_length = self.sentences.max_seq_length
        return model

    @classmethod
    def stored_predictor(cls, stored: Stored) -> Any:
        if stored.runs_natively:
            encoder = stored.encoder()
            return _Sparse(encoder) if encoder.pipeline.metadata.recipe.splade else encoder
        require_hf_extra(f"evaluating {stored.name}", "transformers", *cls.libraries)
        quant, max_length, device = stored.loading
        with quiet_libraries():
            model = _loaded(stored.name, device, quant)
        model.max_seq_length = max_length or model.max_seq_length
        return model

    @classmethod
    def measure(cls, predictor: Any, items: list[Example]) -> Results:
        """Each query searches all the documents of the data."""
        if items[0].label is not None:
            first, second = _encoded(predictor, *([e.texts[i] for e in items] for i in (0, 1)))
            found = np.asarray(predictor.similarity_pairwise(first, second))
            results = metrics.correlations([example.label for example in items], found)
            return results | {"evaluated_rows": len(items)}
        relevance = relevance_of(items)
        documents = list(dict.fromkeys(text for some in relevance.values() for text in some))
        rankings = []
        for query, best in zip(relevance, _best(predictor, [*relevance], documents), strict=True):
            # A text that is also some other row's positive would find itself.
            first = [t for t in best if t != query or relevance[query].get(t)][: metrics.CUT]
            others = [gain for text, gain in relevance[query].items() if gain and text not in first]
            rankings.append(([relevance[query].get(text, 0.0) for text in first], others))
        return metrics.of_rankings(rankings, len(documents)) | {"evaluated_rows": len(items)}

    @classmethod
    def guess(cls, predictor: Any, items: list[Example]) -> tuple[str, Results]:
        return "chance", cls.measure(Chance(), items)


def _trained_texts(example: Example) -> tuple[str, ...]:
    return example.texts[: 2 + _MOST_NEGATIVES]


def _encoded(predictor: Any, queries: list[str], documents: list[str]) -> tuple[Any, Any]:
    if isinstance(predictor, _Sparse | Chance):
        return predictor.encode_query(queries), predictor.encode_document(documents)
    first = processes.shared_out(predictor.encode_query, queries)
    return np.stack(first), np.stack(processes.shared_out(predictor.encode_document, documents))


def _best(predictor: Any, queries: list[str], documents: list[str]) -> Iterator[list[str]]:
    first, second = _encoded(predictor, queries, documents)
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        scores = predictor.similarity(first[start : start + _QUERIES_AT_ONCE], second)
        for places in scores.topk(min(metrics.CUT + 1, len(documents))).indices.tolist():
            yield [documents[place] for place in places]


def _with_body(sentences: Any, body: Any) -> Any:
    sentences[0].model = body
    return sentences


def _loaded(name: str, device: torch.device | str, quant: str | None = None) -> Any:
    pretrained = load_pretrained(name, "", None, quant)
    model = _around(pretrained.model, pretrained.folder)
    model.tokenizer.pad_token = pretrained.tokenizer.pad_token
    return model.to(device).eval()


def _around(body: Any, folder: Path) -> Any:
    """A SentenceTransformer with the folder's modules, and this body in place of its own."""
    from sentence_transformers import SentenceTransformer

    recipe = SentenceRecipe(folder, {VECTOR: body.config.hidden_size}, "mean")
    problem = recipe.unsupported or "".join(recipe.refused[:1]) or (recipe.splade and "SPLADE")
    if problem or body.config.is_encoder_decoder:
        raise UserError(
            f"{body.name_or_path!r} is no plain embedder ({problem or 'it has a decoder'}): train "
            "it with sentence-transformers, or choose another"
        )
    # In their stored dtype, its own weights are only mapped, and never read.
    options = {"model_kwargs": NO_REMOTE_CODE | {"dtype": "auto"}, "local_files_only": True}
    model = SentenceTransformer(str(folder), device="cpu", **options)
    for module in list(model)[1:]:
        module.float()
    return _with_body(model, body)


class _Sparse:
    """A SPLADE model, with the methods of a dense one."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def _encode(self, texts: list[str], prompt_name: str) -> Any:
        from scipy.sparse import csr_array

        vectors = self._encoder.embed_sparse(texts, prompt_name=prompt_name)
        values, indices = (
            np.concatenate([v[key] for v in vectors]) for key in ("values", "indices")
        )
        starts = np.cumsum([0, *(len(vector["indices"]) for vector in vectors)])
        shape = len(texts), self._encoder.config.vocab_size
        return csr_array((values, indices.astype(int), starts), shape)

    def encode_query(self, texts: list[str]) -> Any:
        return self._encode(texts, "query")

    def encode_document(self, texts: list[str]) -> Any:
        return self._encode(texts, "document")

    def similarity(self, first: Any, second: Any) -> Tensor:
        return torch.from_numpy((first @ second.T).toarray())

    def similarity_pairwise(self, first: Any, second: Any) -> Any:
        return (first * second).sum(1)
