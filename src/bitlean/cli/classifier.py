"""Loading a Hugging Face model as a classifier, and tokenizing for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from bitlean.cli.examples import Example
from bitlean.cli.messages import UserError, listed, note

_DEFAULT_MAX_LENGTH = 512
_TOKENIZED_AT_ONCE = 4096


@dataclass(frozen=True)
class Classifier:
    model: Any
    tokenizer: Any
    max_length: int

    def encode(self, examples: list[Example]) -> list[dict[str, Any]]:
        rows = []
        for start in range(0, len(examples), _TOKENIZED_AT_ONCE):
            chunk = examples[start : start + _TOKENIZED_AT_ONCE]
            columns = map(list, zip(*(example.texts for example in chunk), strict=True))
            encoded = self.tokenizer(*columns, truncation=True, max_length=self.max_length)
            for index, example in enumerate(chunk):
                features = {name: values[index] for name, values in encoded.items()}
                rows.append({**features, "labels": self.model.config.label2id[example.label]})
        if full := sum(len(row["input_ids"]) == self.max_length for row in rows):
            note(
                f"{full:,} of {len(rows):,} rows reach {self.max_length} tokens, and are cut there"
            )
        return rows


def load_classifier(
    name: str, labels: list[str], max_length: int | None, pairs: bool
) -> Classifier:
    if Path(name).is_file() or (name.startswith((".", "/", "~")) and not Path(name).is_dir()):
        raise UserError(
            f"{name} is no folder. MODEL comes first: a model's folder, or its hub name"
        )
    # The libraries raise many kinds of error for a model that they cannot find or read.
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        config.id2label = dict(enumerate(_in_order_of_head(labels, config.id2label or {})))
        config.label2id = {label: index for index, label in config.id2label.items()}
        config.problem_type = "single_label_classification"
        model, loading = AutoModelForSequenceClassification.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot load the model {name!r}: {cause}\nMODEL must be a hub name or a folder, with "
            "safetensors weights, a tokenizer and an architecture that has a classification head"
        ) from error
    _check_body_is_pretrained(name, model, loading)
    _prepare_tokenizer(name, tokenizer, model)
    max_length = _checked_max_length(max_length, model, tokenizer, pairs)
    tokenizer.model_max_length = max_length  # so that inference cuts texts as training did
    return Classifier(model, tokenizer, max_length)


def _in_order_of_head(labels: list[str], id2label: dict[Any, str]) -> list[str]:
    """A head that already knows these labels keeps their ids."""
    ids = {str(label).casefold(): int(index) for index, label in id2label.items()}
    if ids.keys() == {label.casefold() for label in labels}:
        return sorted(labels, key=lambda label: ids[label.casefold()])
    return labels


def _check_body_is_pretrained(name: str, model: Any, loading: dict[str, Any]) -> None:
    fresh = [*loading["missing_keys"], *(mismatch[0] for mismatch in loading["mismatched_keys"])]
    prefix = f"{model.base_model_prefix}."
    if body := sorted(key for key in fresh if key.startswith(prefix) and ".pooler." not in key):
        raise UserError(
            f"the weights of {name!r} do not fit its config.json: {listed(body, limit=2)} would "
            "start at random. Fetch or export the model again"
        )


def _prepare_tokenizer(name: str, tokenizer: Any, model: Any) -> None:
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name!r} has no tokenizer files: save its tokenizer beside the model")
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise UserError(
                f"the tokenizer of {name!r} has no pad_token: set one and save it again"
            )
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.pad_token_id


def _checked_max_length(wanted: int | None, model: Any, tokenizer: Any, pairs: bool) -> int:
    limit = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(positions, "padding_idx", None)) is not None:
        limit -= padding + 1  # RoBERTa counts positions from after its padding id
    if wanted is None:
        return int(min(limit, tokenizer.model_max_length, _DEFAULT_MAX_LENGTH))
    least = tokenizer.num_special_tokens_to_add(pair=pairs) + 1 + pairs
    if not least <= wanted <= limit:
        raise UserError(f"for this model, --max-length must be from {least} to {limit}")
    return wanted
