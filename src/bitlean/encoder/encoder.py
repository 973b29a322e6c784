"""The encoder and its tasks."""

import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np
import torch

from bitlean.backends.encoder import Floats
from bitlean.backends.gpu import checked_device, wants_triton
from bitlean.convert.new_folder import new_model_folder
from bitlean.encoder import spans
from bitlean.encoder.config import BERTConfig
from bitlean.encoder.folders import OWN_FILE, ModelFolder
from bitlean.encoder.layout import HEADS, check_divides, head_of
from bitlean.encoder.mapping import Mapping
from bitlean.encoder.metadata import Metadata
from bitlean.encoder.network import Network
from bitlean.encoder.padded import Output, run_padded
from bitlean.encoder.quant_config import QuantConfig
from bitlean.encoder.ranks import Ranks, check_mapping
from bitlean.encoder.texts import Truncator, check_readable, checked_texts, chunks
from bitlean.encoder.tokenizer import windows
from bitlean.encoder.weights import Quantization, read_weights, write_weights


class Prediction(TypedDict):
    label: str
    score: float
    scores: dict[str, float]


class Ranked(TypedDict):
    index: int
    score: float


class _Unspoken(str):
    """A default that can be told from the same value, given."""


_INT8 = _Unspoken("int8")
_LEAST_LENGTH = 8


class Encoder:
    """A BERT or RoBERTa model, for inference. Several threads may call one at once.

    Tasks take a list of texts and give results in its order; a lone text gets a lone result.
    """

    def __init__(
        self,
        config: BERTConfig,
        scheme: str | None,
        network: Network,
        metadata: Metadata,
        max_length: int | None,
    ) -> None:
        """Use `from_pretrained`."""
        self.config, self.quant, self.labels = config, scheme, metadata.labels
        self._network, self._metadata, self._head = network, metadata, head_of(config)
        if max_length is not None and not _LEAST_LENGTH <= max_length <= network.max_length:
            raise ValueError(
                f"for this model, max_length must be from {_LEAST_LENGTH} to {network.max_length}"
            )
        saved = max(
            metadata.recipe.max_length or metadata.max_length or network.max_length, _LEAST_LENGTH
        )
        self._max_length = max_length or min(saved, network.max_length)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        quant: str | QuantConfig | None = _INT8,
        mapping: Mapping | None = None,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        max_length: int | None = None,
        token_budget: int = 8192,
    ) -> Self:
        """Load a hub model, or a folder of transformers, TensorRT-LLM or `save_pretrained`.

        Args:
            quant: a scheme of `bitlean.quantize`, a QuantConfig, or None for float. A
                folder of `save_pretrained` keeps the scheme that it was saved in.
            mapping: for tensor parallelism, on every process that torchrun starts.
            dtype: of the activations on a GPU; by default the config's. A CPU uses float32.
            max_length: the tokens that are read of a text, if not as many as the model says.
            token_budget: the tokens of one batch. It bounds memory, and changes no result.
        """
        quantization = Quantization.of(quant)
        mapping, device = mapping or Mapping(), checked_device(device)
        allowed = [torch.float32] + [torch.float16, torch.bfloat16] * (
            device.type != "cpu" or wants_triton(device)
        )
        if dtype not in (None, *allowed):
            raise ValueError(f"on {device}, dtype must be None or one of {allowed}, not {dtype!r}")
        check_mapping(mapping)
        for name, value in (("token_budget", token_budget), ("max_length", max_length or 1)):
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a whole number from 1 on, not {value!r}")
        folder = ModelFolder(name_or_folder)
        if folder.is_own:
            saved, saved_length = folder.saved_options()
            max_length, scheme = max_length or saved_length, folder.own_scheme
            agrees = quant is _INT8 or quant in (saved, scheme)
            if scheme and (not agrees or mapping.tp_size > 1):
                raise ValueError(
                    f"{folder.path} was saved in {scheme}, for one process: leave out quant and "
                    "mapping, or load the float model that it came from"
                )
            if agrees:
                quant, quantization = saved, Quantization(scheme)
        check_divides(folder.config, mapping.tp_size)

        config = folder.config
        ranks = Ranks(mapping, device) if mapping.world_size > 1 else None
        with torch.inference_mode(False), torch.device("cpu"):
            body, head = read_weights(
                folder, quantization, ranks.mapping.rank if ranks else 0, mapping.tp_size
            )
            config.mapping = ranks.mapping if ranks else mapping
            config.quantization = quant if isinstance(quant, QuantConfig) else QuantConfig()
            network = Network(config, body, head, device, dtype, ranks, token_budget)
        return cls(
            config, quantization.scheme, network, Metadata(folder, network.engine), max_length
        )

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `from_pretrained` loads as it is. It replaces an earlier one."""
        if self.config.mapping.world_size > 1:
            raise ValueError("a rank has only its shard: save from a single process")
        target = Path(folder)
        if (target / "config.json").exists() and not (target / OWN_FILE).exists():
            raise FileExistsError(
                f"{target} holds another kind of model, which would be lost: choose another folder"
            )
        with new_model_folder(target) as written:
            write_weights(written / OWN_FILE, self._network.weights())
            quant = self.config.quantization
            options = {
                "quant": quant.quant_algo and quant.to_dict(),
                "max_length": self._max_length,
            }
            self._metadata.write(written, options)

    @property
    def max_length(self) -> int:
        """The tokens that are read of a text at once, special ones included."""
        return self._max_length

    def __repr__(self) -> str:
        return f"Encoder({self.config.architecture}, quant={self.quant!r})"

    def __call__(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None
    ) -> Output:
        """Run padded token ids, as a transformers model does."""
        width = {None: self.config.hidden_size, "answer": 2}.get(self._head, len(self.labels))
        return run_padded(
            self._network, self._head, width, input_ids, attention_mask, token_type_ids
        )

    def embed(
        self, texts: Any, *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Floats:
        """Return a float32 vector for each text, read after a prompt: the model's, or yours."""
        recipe, network, items = self._metadata.recipe, self._network, checked_texts(texts)
        if recipe.unsupported:
            raise NotImplementedError(f"this model cannot embed here: {recipe.unsupported}")
        prefix, truncator = recipe.prompt(prompt_name, prompt), self._truncator()
        prepare = str.lower if recipe.lower_case else str
        unpooled = 0
        if prefix and not recipe.pools_prompt:
            (ids,) = self._metadata.tokenizer.split([prepare(prefix)])
            unpooled = self._metadata.tokenizer.place_of_last(ids) + len(ids)

        vectors, done = np.empty((len(items), recipe.width), np.float32), 0
        for batch in network.batches(truncator.sequences(prepare(prefix + text) for text in items)):
            rows = network.run(batch, recipe.poolings, unpooled)
            for step in recipe.steps:
                rows = step(rows)
            vectors[done : done + len(rows)] = rows
            done += len(rows)
        truncator.warn()
        return vectors[0] if isinstance(texts, str) else vectors

    def classify(self, texts: Any) -> Any:
        """Return a Prediction for each text, or for each pair of texts."""
        self._require_head("sequence", "classify")
        predictions, score = [], self._metadata.label_function()
        for logits in self._sequence_logits(checked_texts(texts, pairs=True)):
            scores, best = score(logits).tolist(), int(logits.argmax())
            by_label = dict(zip(self.labels, scores, strict=True))
            predictions.append(
                Prediction(label=self.labels[best], score=scores[best], scores=by_label)
            )
        return predictions[0] if isinstance(texts, str) else predictions

    def rerank(
        self, query: str, documents: Iterable[str], *, top_k: int | None = None
    ) -> list[Ranked]:
        """Return each document's index and score, the best first."""
        self._require_head("sequence", "rerank")
        if not isinstance(query, str):
            raise TypeError(f"the query must be a str, not {type(query).__name__}")
        if top_k is not None and top_k < 0:
            raise ValueError(f"top_k must be None, or 0 or more, not {top_k}")
        score = self._metadata.rerank_function()
        logits = self._sequence_logits([(query, text) for text in checked_texts(documents)])
        # By the logits, which still differ where a sigmoid has reached 1.
        margins = [row[-1] - row[:-1].sum() for row in logits]
        order = sorted(range(len(logits)), key=lambda index: -margins[index])[:top_k]
        return [Ranked(index=index, score=float(score(logits[index])[-1])) for index in order]

    def tag(self, texts: Any) -> Any:
        """Return each text's entities, with `text[start:end]` as their text."""
        self._require_head("token", "tag")
        tokenizer, items, results = self._metadata.tokenizer, checked_texts(texts), []
        check_readable(items)
        size, first = self._max_length - tokenizer.special_count(1), tokenizer.place_of_last([])
        for chunk in chunks(items):
            encodings = tokenizer.split_with_offsets(chunk)
            plans = [(encoding.ids, windows(len(encoding), size)) for encoding in encodings]
            outputs = self._network.token_outputs(
                tokenizer.join(ids[w.start : w.stop]) for ids, plan in plans for w in plan
            )
            for text, encoding, (_, plan) in zip(chunk, encodings, plans, strict=True):
                logits = spans.merge_windows(
                    plan, [rows[first:] for rows in islice(outputs, len(plan))]
                )
                results.append(spans.find_entities(text, encoding, logits, self.labels))
        return results[0] if isinstance(texts, str) else results

    def answer(self, question: Any, context: Any, *, max_answer_tokens: int = 30) -> Any:
        """Return the likeliest Answer in the context. Either argument may be a list, or both."""
        self._require_head("answer", "answer")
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

        truncator, answers = self._truncator(), []
        for chunk in chunks(zip(questions, contexts, strict=True)):
            answers += self._answer_some(chunk, truncator, max_answer_tokens)
        truncator.warn()
        return answers[0] if isinstance(question, str) and isinstance(context, str) else answers

    def _answer_some(
        self, pairs: list[tuple[str, str]], truncator: Truncator, max_tokens: int
    ) -> list[spans.Answer]:
        tokenizer = self._metadata.tokenizer
        room = self._max_length - tokenizer.special_count(2)
        questions = tokenizer.split([question for question, _ in pairs])
        encodings = tokenizer.split_with_offsets([context for _, context in pairs])
        plans = []
        for asked, encoding in zip(questions, encodings, strict=True):
            kept = asked[: max(room // 2, room - len(encoding))]
            truncator.has_cut |= len(kept) < len(asked)
            plans.append((kept, encoding.ids, windows(len(encoding), room - len(kept))))
        outputs = self._network.token_outputs(
            tokenizer.join(kept, ids[w.start : w.stop]) for kept, ids, plan in plans for w in plan
        )
        answers = []
        for (_, context), encoding, (kept, _, plan) in zip(pairs, encodings, plans, strict=True):
            first = tokenizer.place_of_last(kept, [])
            places = [0, *range(first, first + len(plan[0]))]
            logits = [rows[places] for rows in islice(outputs, len(plan))]
            answers.append(spans.find_answer(context, encoding, plan, logits, max_tokens))
        return answers

    def _truncator(self) -> Truncator:
        return Truncator(self._metadata.tokenizer, self._max_length)

    def _sequence_logits(self, items: list[Any]) -> list[Floats]:
        truncator, prompt = self._truncator(), self._metadata.recipe.default_prompt
        if prompt:  # a cross-encoder's goes before the query
            items = [
                prompt + item if isinstance(item, str) else (prompt + item[0], item[1])
                for item in items
            ]
        logits = list(self._network.sequence_logits(truncator.sequences(items)))
        truncator.warn(stacklevel=4)
        return logits

    def _require_head(self, head: str, task: str) -> None:
        if self._head != head:
            ending = next(ending for ending, name in HEADS.items() if name == head)
            raise ValueError(
                f"{task} needs a model saved as Bert{ending} or the like, and this one is "
                f"{self.config.architecture}: choose one that is fine-tuned for the task"
            )
