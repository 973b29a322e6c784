"""What each task says: how its data is read, how it is learned, and how it is measured."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bitlean.data.columns import COLUMNS_KEY
from bitlean.data.dataset import MAX_HELD_OUT, Dataset, Rows, Split, key_of, split_examples
from bitlean.data.given import Given
from bitlean.encoder import Encoder
from bitlean.engine import weight_cache
from bitlean.errors import UserError, require_hf_extra
from bitlean.files.atomic import writing
from bitlean.lora import merge
from bitlean.nn.experts import FrozenExperts
from bitlean.training.batches import Batches, Tokens, generator_for, of_like_length
from bitlean.training.defaults import Pace
from bitlean.training.from_source import quantized_already
from bitlean.training.metrics import Results
from bitlean.training.new_head import drop_pooling
from bitlean.training.options import Options
from bitlean.training.predictors import Host, Loading, Stored
from bitlean.training.pretrained import (
    Pretrained,
    checked_max_length,
    is_quantized,
    load_pretrained,
    narrowed,
    quiet_libraries,
)
from bitlean.training.progress import log

__all__ = ["Results", "Task"]

_MOST_IN_FLOAT = 2**30  # weights


class Task(nn.Module):
    """The class reads and measures. An instance holds a model in training, and its rows: called
    with the indices of some, it returns their loss."""

    head: ClassVar[str]  # the end of its auto class's name
    peft_type: ClassVar[str]
    decisive: ClassVar[tuple[str, ...]]  # the metrics in which it must beat its baseline
    unit: ClassVar[str] = "rows"
    libraries: ClassVar[tuple[str, ...]] = ()
    has_classes: ClassVar[bool] = False
    compares_with_base: ClassVar[bool] = False  # rather than with its guess
    is_scored_natively: ClassVar[bool] = True  # by Encoder, if that runs the family
    wants_dropout: ClassVar[bool] = True
    needs_float32: ClassVar[bool] = False  # in the saved model
    pace = Pace(epochs=5, rate=1.2e-3, batch_size=16)

    rows: list[Tokens]
    largest_norm = 1.0  # of a step's gradient

    @staticmethod
    def read(given: Given, trained: Rows | None, /) -> Rows:
        raise NotImplementedError

    @staticmethod
    def key(item: Any, /) -> bytes:
        """Equal for rows that must not be on both sides of a split."""
        return key_of(item)

    @classmethod
    def split(cls, items: list[Any], share: float, seed: int, legacy: bool) -> Split:
        return split_examples(items, share, seed, list(map(cls.key, items)))

    @classmethod
    def sample(cls, items: list[Any]) -> list[Any]:
        """What to measure on if nothing is held out."""
        return items[:MAX_HELD_OUT]

    @classmethod
    def measure(cls, predictor: Any, items: list[Any]) -> Results:
        raise NotImplementedError

    @classmethod
    def guess(cls, predictor: Any, items: list[Any]) -> tuple[str, Results]:
        """The name and the scores of a baseline that does not run the model."""
        raise NotImplementedError

    @classmethod
    def stored_predictor(cls, stored: Stored) -> Any:
        return stored.encoder() if stored.runs_natively else cls.host_of(stored)

    @classmethod
    def host_of(cls, stored: Stored) -> Host:
        require_hf_extra(f"evaluating {stored.name}", "transformers")
        quant, max_length, device = stored.loading
        with quiet_libraries():
            found = load_pretrained(stored.name, cls.head, None, quant)
        if found.fresh:
            raise UserError(f"{stored.name!r} has no weights for {found.fresh[0]}: train it first")
        found.tokenizer.model_max_length = checked_max_length(max_length, found, 4)
        return Host(found.model, found.tokenizer, device)

    def __init__(self, options: Options, data: Dataset, checkpoint: Path | None) -> None:
        """With a checkpoint, the model comes from there."""
        super().__init__()
        self.options, self.data = options, data
        self.pretrained = self.load(str(checkpoint or options.model), options.quant)
        self.model, self.tokenizer = self.pretrained.model, self.pretrained.tokenizer
        if not options.lora and is_quantized(self.model):
            raise quantized_already(options.model)
        weights = sum(weight.numel() for weight in self.model.parameters())
        has_frozen = any(isinstance(module, FrozenExperts) for module in self.model.modules())
        # Whoever trains a large model quantized has no room to measure it in float32.
        is_large = is_quantized(self.model) and (weights > _MOST_IN_FLOAT or has_frozen)
        self.scores_adapter = bool(options.adapter_only or is_large)
        if added := self.pretrained.added_rows:
            log.warning(
                f"The tokenizer has {added:,} more tokens than the embedding table, which grows "
                "to fit" + (", and is trained with the adapter" if options.lora else "")
            )

    def load(self, name: str, quant: str | None) -> Pretrained:
        return load_pretrained(name, self.head, self.configure, quant)

    def configure(self, config: Any) -> None:
        """In the config, the columns stay with the model when it is converted or uploaded."""
        is_for_whole_texts = self.head.endswith("SequenceClassification")
        if not is_for_whole_texts and drop_pooling(config) and self.options.lora:
            raise UserError(
                f"{self.options.model!r} ends in a classifier's pooling, which an adapter cannot "
                "take away: leave out --lora, or start from the model that it came from"
            )
        vars(config).pop(COLUMNS_KEY, None)
        if self.data.text_columns:
            setattr(config, COLUMNS_KEY, list(self.data.text_columns))

    def prepare(self, items: list[Any]) -> None:
        """Make these the rows to train on."""
        raise NotImplementedError

    def start(self) -> None:
        """Before the first step."""

    @property
    def size(self) -> int:
        """The rows of an epoch."""
        return len(self.rows)

    @property
    def starts_trained(self) -> bool:
        return self.pretrained.has_trained_head

    @contextmanager
    def predicting(self) -> Iterator[Any]:
        """Yield the model in training as a predictor."""
        limit = self.tokenizer.model_max_length
        try:
            yield self.predictor_of(self.model)
        finally:
            self.tokenizer.model_max_length = limit
            self.train()

    def sample_output(self, predictor: Any, items: list[Any]) -> Results:
        """Something to read, where a score says little."""
        return {}

    def batches(self, epoch: int) -> Batches:
        lengths = [len(row["input_ids"]) for row in self.rows]
        generator = generator_for(self.options.seed, epoch)
        return of_like_length(lengths, self.options.batch_size, generator)

    def balancing(self, counts: Tensor) -> Tensor | None:
        """With --class-weights, those that give each class the same share of the loss."""
        if not self.options.class_weights:
            return None
        return self.weighted(
            counts.sum() / ((counts > 0).sum() * counts.clamp(min=1)) * (counts > 0)
        )

    def weighted(self, weights: Tensor) -> Tensor:
        """Clipping at the usual norm would cut a rare class's batches back to the others' size."""
        self.largest_norm = max(float(weights.max()), 1.0)
        return weights.to(self.options.device, torch.float32)

    def add_adapter(self, rank: int) -> None:
        from bitlean.training.adapter import with_adapter  # imports PEFT, which takes a second

        self.model = with_adapter(self.pretrained, self.peft_type, rank)

    def save_checkpoint(self, folder: Path) -> None:
        if self.options.lora:
            from bitlean.training.adapter import save_weights

            save_weights(self.model, folder)
        else:
            self.save_model(self.model, folder)

    def load_checkpoint(self, folder: Path) -> None:
        if self.options.lora:
            from bitlean.training.adapter import load_weights

            load_weights(self.model, folder)

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        """With --lora, this is only the adapter."""
        if self.options.lora:
            from bitlean.training.adapter import save_adapter

            save_adapter(self.model, self.pretrained, self.peft_type, folder)
            self._save_tokenizer(folder)
        else:
            self.save_model(narrowed(self.model, dtype), folder)

    def save_model(self, model: Any, folder: Path) -> None:
        with writing(folder / "model.safetensors"):
            model.save_pretrained(folder)
        self._save_tokenizer(folder)

    def _save_tokenizer(self, folder: Path) -> None:
        with writing(folder / "tokenizer.json"):
            self.tokenizer.save_pretrained(folder)

    def free_model(self) -> None:
        self.model = self.pretrained.model = None

    def save_merged(self, folder: Path, dtype: torch.dtype) -> None:
        """Into the base's own weights: those that --quant held would bring their rounding along."""
        self.save_model(narrowed(merge(self._adapted(folder, None)), dtype), folder)

    def _adapted(self, folder: Path, quant: str | None) -> Any:
        from bitlean.training.adapter import load_adapter

        return load_adapter(self.load(self.options.model, quant).model, folder)

    def predictor_of(self, model: Any) -> Any:
        return Host(model, self.tokenizer, self.options.device)

    def saved_predictor(self, folder: Path) -> Any:
        if self.scores_adapter:
            return self.predictor_of(self._adapted(folder, self.options.quant))
        return self.encoder_of(folder) or self.saved_host(folder)

    def encoder_of(self, folder: Path) -> Encoder | None:
        """If the engine runs the saved model."""
        stored = Stored(folder, Loading(max_length=self.options.max_length))
        if not (
            self.is_scored_natively and stored.runs_natively and self.options.device.type == "cpu"
        ):
            return None
        with weight_cache.turned_off(), suppress(UserError):  # the folder is about to move
            return stored.encoder()
        return None  # it has a setting that only transformers follows

    def saved_host(self, folder: Path) -> Any:
        return self.predictor_of(load_pretrained(str(folder), self.head).model)

    def untrained_predictor(self) -> Any:
        """The model before training, if it could do the task."""
        quant = self.options.quant if self.scores_adapter else None
        base = self.load(self.options.model, quant)
        return self.predictor_of(base.model) if base.has_trained_head else None
