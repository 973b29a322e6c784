"""The models that are measured. Each has the methods of an Encoder that its task calls."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.gpu import checked_device
from bitlean.checkpoints.encoder_folder import OPTIONS_KEY
from bitlean.encoder import Encoder, ranking, scores, spans, words
from bitlean.encoder.texts import check_count
from bitlean.errors import UserError, naming
from bitlean.files.hub import SIDE_FILES, model_folder, transformer_folder
from bitlean.files.json_files import read_json
from bitlean.formats.schemes import SCHEMES
from bitlean.models import ENCODER_FAMILIES
from bitlean.models.config import Config
from bitlean.training.batches import Tokens, padded
from bitlean.training.options import check_choice, model_name
from bitlean.training.progress import bar
from bitlean.training.tokens import encodings, text_rows, windowed_rows

_TOKENS_AT_ONCE, _LOGITS_AT_ONCE = 2048, 2**26


class Loading(NamedTuple):
    quant: str | None = None
    max_length: int | None = None
    device: torch.device | str = "cpu"

    def check(self) -> None:
        if self.quant is not None:
            check_choice("quant", self.quant, SCHEMES)
        check_count("max_length", self.max_length)
        checked_device(self.device)


class Stored:
    """What is known of a model before its weights are read."""

    def __init__(self, model: Any, loading: Loading) -> None:
        self.loading, self._encoder = loading, model if isinstance(model, Encoder) else None
        self.config: dict[str, Any]
        if self._encoder:
            if loading != Loading():
                raise UserError("an Encoder runs as it is: give no quant, max_length or device")
            self.name, self.config = repr(model), model.pipeline.metadata.config
            modules, answers = (
                model.pipeline.metadata.recipe.has_modules,
                model.pipeline.metadata.recipe.widths,
            )
            self.has_modules, self.scores_by_modules = modules, modules and "scores" in answers
        else:
            self.name = model_name(model)
            folder = model_folder(self.name, SIDE_FILES)
            if not (path := folder / "config.json").is_file():
                path = transformer_folder(folder) / "config.json"
            if not path.is_file():
                raise UserError(
                    f"{self.name} has no config.json: give a model's folder, or merge its adapter"
                )
            self.config, self.has_modules = read_json(path), (folder / "modules.json").is_file()
            settings = folder / "config_sentence_transformers.json"
            kind = read_json(settings).get("model_type") if settings.is_file() else None
            self.scores_by_modules = kind == "CrossEncoder"
        with naming(self.name):  # type: ignore[arg-type]
            config = Config(self.config)
            names = {int(index): str(name) for index, name in config.get("id2label", {}).items()}
            self.labels = [names.get(index, f"LABEL_{index}") for index in range(config.labels)]
        self.is_causal = config.architecture.endswith(("ForCausalLM", "LMHeadModel"))
        self.scores_by_modules &= config.task != "sequence"
        self.runs_natively = (
            bool(self._encoder) or config.get("model_type", "bert") in ENCODER_FAMILIES
        )

    def encoder(self) -> Encoder:
        if self._encoder:
            return self._encoder
        quant, max_length, device = self.loading
        as_saved: dict[str, Any] = {} if OPTIONS_KEY in self.config else {"quant": None}
        try:
            return Encoder.from_pretrained(
                self.name,
                device=device,
                max_length=max_length,
                **{"quant": quant} if quant else as_saved,
            )
        except (ValueError, NotImplementedError) as error:
            raise UserError(str(error)) from error


class Host:
    """A transformers model, whose tokenizer's `model_max_length` is the one to read by."""

    def __init__(self, model: Any, tokenizer: Any, device: torch.device | str) -> None:
        self.model, self.tokenizer = model.to(device).eval(), tokenizer
        self.labels = [name for _, name in sorted(model.config.id2label.items())]

    def batches(
        self, rows: list[Tokens], on_left: bool = False
    ) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """Of like length, each with the places of its rows."""
        lengths = [len(row["input_ids"]) for row in rows]
        order, groups = iter(sorted(range(len(rows)), key=lambda index: -lengths[index])), []
        head = self.model.get_output_embeddings()
        tokens = min(_TOKENS_AT_ONCE, _LOGITS_AT_ONCE // (1 if head is None else len(head.weight)))
        for first in order:
            groups.append([first, *islice(order, max(tokens // lengths[first] - 1, 0))])
        for places in bar("Evaluating", groups, delay=3, unit="batch"):
            some = [rows[place] for place in places]
            yield places, padded(some, self.tokenizer.pad_token_id, self.model.device, on_left)

    def classify(self, items: list[Any]) -> list[ranking.Prediction]:
        logits = self._text_logits([(item,) if isinstance(item, str) else item for item in items])
        problem = self.model.config.problem_type
        is_exclusive = len(self.labels) > 1 and problem != "multi_label_classification"
        score = scores.softmax if is_exclusive else scores.sigmoid
        score = scores.identity if problem == "regression" else score
        return ranking.predictions(logits, self.labels, score)

    def rerank(self, query: str, documents: list[str]) -> list[ranking.Ranked]:
        logits = self._text_logits([(query, document) for document in documents])
        score = scores.softmax if len(self.labels) > 1 else scores.sigmoid
        return ranking.ranked(logits, ranking.relevant_label(self.labels, None), score, None)

    def tag(self, texts: list[str]) -> list[list[spans.Entity]]:
        cut = words.cut_for(vars(self.model.config), partial(encodings, self.tokenizer))
        return list(words.tagged(cut, texts, self._entities))

    def _entities(self, texts: list[str]) -> list[list[spans.Entity]]:
        plans = list(windowed_rows(self.tokenizer, texts))
        outputs = iter(self._logits([row for plan in plans for row in plan.rows], False))
        found = []
        for text, (encoding, windows, _, first) in zip(texts, plans, strict=True):
            parts = [logits[first:] for logits in islice(outputs, len(windows))]
            merged = spans.merge_windows(windows, parts)
            found.append(spans.find_entities(text, encoding, merged, self.labels))
        return found

    def _text_logits(self, items: list[tuple[str, ...]]) -> Any:
        rows = text_rows(self.tokenizer, items)
        return np.stack(self._logits(rows, reads_the_end(self.model)))

    @torch.no_grad()
    def _logits(self, rows: list[Tokens], on_left: bool) -> list[Any]:
        found: list[Any] = [None] * len(rows)
        for places, batch in self.batches(rows, on_left):
            logits = self.model(**batch).logits.float().cpu().numpy()
            for place, values in zip(places, logits, strict=True):
                found[place] = values
        return found


def reads_the_end(model: Any) -> bool:
    """Padding on the left would shift the positions, but XLNet's head reads the last of them."""
    return bool(model.config.model_type == "xlnet")
