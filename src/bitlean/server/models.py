"""The models that are served, and what each can do."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from bitlean.checkpoints.opening import generates
from bitlean.decoder import Decoder
from bitlean.encoder import Encoder, ranking, scores, words
from bitlean.encoder.texts import Reader
from bitlean.engine.budget import Budget
from bitlean.errors import UserError
from bitlean.server.dialects import Refusal
from bitlean.text.tokenizer import Sequence

Run = Callable[[list[Sequence]], Iterable[Any]]  # gives a result for each sequence

POOLINGS = {"cls": "cls", "mean": "mean", "last-token": "lasttoken"}


class _Read(Reader):
    """Its items are sequences already."""

    def sequences(self, items: list[Any]) -> Iterable[Any]:
        return items


class ServedDecoder:
    """A language model or one of its adapters, under the name that requests know it by."""

    tasks = ("generate",)

    def __init__(self, name: str, decoder: Decoder, adapter: str | None = None) -> None:
        self.name = name
        self.generator = decoder.generator if adapter is None else decoder.adapters[adapter]
        self.quant, self.max_length = decoder.quant, decoder.max_length
        self.splitter = self.generator.tokenization.tokenizer
        self.family, self.size = self.generator.model.family, self.generator.model.size


class ServedEncoder:
    """Its tasks in two halves: reading, for each request, and running, for a batch of many."""

    def __init__(self, name: str, encoder: Encoder, pooling: str | None = None) -> None:
        self.name, self.labels, self.pipeline = name, encoder.labels, encoder.pipeline
        self.quant, self.max_length = encoder.quant, encoder.max_length
        self.family = str(self.pipeline.metadata.config["model_type"])
        self.size = sum(self.pipeline.model.engine.sizes().values())
        self.hidden_size = self.pipeline.model.spec.hidden
        self.recipe, self.splitter = (
            self.pipeline.metadata.recipe,
            self.pipeline.metadata.tokenizer.backend,
        )
        self.tasks = self._tasks(is_sparse=pooling == "splade")
        if not self.tasks:
            cause = self.recipe.unsupported or f"no route serves a {self.pipeline.architecture}"
            raise UserError(f"cannot serve {name}: {cause}. Use Encoder, or bitlean predict")
        if pooling in POOLINGS and "embed" in self.tasks and len(self.recipe.poolings) == 1:
            self.recipe.poolings = (POOLINGS[pooling],)
        elif pooling and (pooling != "splade" or "embed_sparse" not in self.tasks):
            raise UserError(f"{name} cannot pool by {pooling}: leave out --pooling")

    def _tasks(self, is_sparse: bool) -> tuple[str, ...]:
        """The first is its own."""
        head, tasks = self.pipeline.model.head, tuple[str, ...]()
        if head in ("token", "answer"):
            if not hasattr(self.splitter, "encode_batch"):
                raise UserError(f"cannot serve {self.name}: its tokenizer gives no offsets")
            return ("tag" if head == "token" else "answer",)
        with suppress(ValueError, NotImplementedError):
            self.pipeline.require_scores("classify")
            tasks = ("predict",)
            self.relevant = ranking.relevant_label(self.labels, None)
            tasks = ("rerank", *tasks) if len(self.labels) == 1 else (*tasks, "rerank")
        if tasks or self.recipe.unsupported or head not in (None, "lm"):
            return tasks
        if not (self.recipe.splade or is_sparse):
            tasks += ("embed",)
        if head == "lm" and not self.pipeline.metadata.is_causal:
            tasks += ("embed_sparse",)
        return tasks

    @cached_property
    def word_cut(self) -> words.WordCut | None:
        metadata = self.pipeline.metadata
        return words.cut_for(metadata.config, metadata.tokenizer.split_with_offsets)

    def reader(self, task: str, items: list[Any], prompt: str, direction: str | None) -> Reader:
        """What turns one request's texts into sequences."""
        metadata = self.pipeline.metadata
        if task.startswith("embed"):
            reader = self.pipeline.embedding_reader(prompt)
        else:
            chat = metadata.scoring_chat(has_pairs=any(type(item) is tuple for item in items))
            reader = Reader(metadata.tokenizer, self.max_length, prompt, chat=chat)
        if direction:
            reader.tokenizer = copy.copy(reader.tokenizer)
            reader.tokenizer.keeps_end = direction.lower() == "left"
        return reader

    def runner(self, task: str, reader: Reader, *options: Any) -> Run:
        """The options of "embed" are its dimensions, and whether to normalize."""
        (read := copy.copy(reader)).__class__ = _Read
        embedder, model, metadata = (
            self.pipeline.embedder,
            self.pipeline.model,
            self.pipeline.metadata,
        )
        if task == "embed_sparse":
            return lambda sequences: embedder.sparse(read, sequences)
        if task == "embed_all":
            return model.token_outputs
        if task != "embed":
            return lambda sequences: ranking.text_logits(model, metadata, read, sequences)
        dimensions, normalize = options
        if (dimensions or 0) > embedder.width:
            raise Refusal(
                422, f"this model has {embedder.width} dimensions, not {dimensions}", "dimensions"
            )
        return lambda sequences: embedder.dense(
            read, sequences, dimensions, unit_before_cut=False, unit_after_cut=normalize
        )

    def score(self, task: str) -> scores.Function:
        """Clients expect 0 to 1, even from a cross-encoder that is saved to give logits."""
        metadata = self.pipeline.metadata
        is_regression = task == "predict" and metadata.config.get("problem_type") == "regression"
        if len(metadata.labels) == 1 and not is_regression:
            return scores.sigmoid
        return metadata.rerank_function() if task == "rerank" else metadata.label_function()


Served = ServedEncoder | ServedDecoder


def load(
    source: str,
    name: str,
    pooling: str | None = None,
    adapters: dict[str, str] | None = None,
    budget: Budget | None = None,
    **options: Any,
) -> list[Served]:
    """As a Decoder, followed by its adapters, if the model generates. Else as an Encoder."""
    if not generates(source, options.get("revision")):
        return [ServedEncoder(name, Encoder.from_pretrained(source, **options), pooling)]
    if pooling:
        raise UserError(f"{source} is a language model: leave out --pooling")
    decoder = Decoder.from_pretrained(source, adapters=adapters, cache_memory=budget, **options)
    return [
        ServedDecoder(name, decoder),
        *(ServedDecoder(one, decoder, one) for one in decoder.adapters),
    ]


def choose(models: list[Served], name: str | None, *tasks: str) -> Any:
    """With one model any name will do. Without a name, it is the first that has one of `tasks`."""
    if name and all(model.name != name for model in models):
        name = name.removesuffix(":latest")  # which Ollama's clients add
    if name and models[1:] and not (models := [m for m in models if m.name == name]):
        message = "there is no model of that name here: GET /v1/models lists them"
        raise Refusal(404, message, "model", "model_not_found")
    for model in models:
        if not tasks or not {*tasks}.isdisjoint(model.tasks):
            return model
    able = "; ".join(f"{model.name} can {', '.join(model.tasks)}" for model in models)
    raise Refusal(424, f"this needs a model that can {tasks[0]}, and {able}", "model")
