"""Loading a Hugging Face model and its tokenizer for a fine-tune."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from bitlean.cli.messages import UserError, note
from bitlean.cli.model_sizes import check_sizes
from bitlean.convert.hub import SIDE_FILES, WEIGHT_FILES, model_folder
from bitlean.data.messages import listed
from bitlean.integrations.transformers import BitleanConfig
from bitlean.nn.quantized_weight import QuantizedWeight

_DEFAULT_MAX_LENGTH = 512

Row = dict[str, Any]


@dataclass
class Pretrained:
    model: Any  # None once it is saved, to free its memory
    tokenizer: Any
    fresh: list[str]  # the weights that start at random
    added_rows: int  # of the embedding table, for a tokenizer that was larger
    auto_class: Any
    load_base: Callable[[str | None], Any]  # the model as it was before training, in this scheme


@dataclass(frozen=True)
class Task:
    """A model with its tokenized rows."""

    pretrained: Pretrained
    peft_type: str
    train: list[Row]
    evaluation: list[Row]
    collate: Callable[[list[Row]], Any]
    score: Callable[[Any, Any], tuple[float, int]]  # of a model and a batch: a sum and its count
    results: Callable[[float, int], dict[str, float]]  # of the mean score and its count


def load_pretrained(
    name: str, arguments: Namespace, auto_class: Any, head: str, configure: Callable[[Any], None]
) -> Pretrained:
    if Path(name).is_file() or (name.startswith((".", "/", "~")) and not Path(name).is_dir()):
        raise UserError(
            f"{name} is no folder. MODEL comes first: a model's folder, or its hub name"
        )
    folder = model_folder(name, SIDE_FILES + WEIGHT_FILES)

    def load(quant: str | None) -> Pretrained:
        model, tokenizer, fresh = _load(name, folder, auto_class, head, configure, quant)
        if not arguments.lora and getattr(model.config, "quantization_config", None):
            raise _quantized_already(name)
        model.name_or_path = model.config.name_or_path = name  # an adapter records it
        _check_body_is_pretrained(name, model, fresh)
        _prepare_tokenizer(name, tokenizer, model)
        added = _grow_embeddings(name, tokenizer, model)
        return Pretrained(model, tokenizer, fresh, added, auto_class, lambda q: load(q).model)

    pretrained = load(arguments.quant)
    if pretrained.added_rows:
        note(
            f"The tokenizer has {pretrained.added_rows:,} more tokens than the embedding table, "
            "which grows to fit" + ", and is trained with the adapter" * bool(arguments.lora)
        )
    return pretrained


def _load(
    name: str,
    folder: Path,
    auto_class: Any,
    head: str,
    configure: Callable[[Any], None],
    quant: str | None,
) -> tuple[Any, Any, list[str]]:
    # The libraries raise many kinds of error for a model that they cannot read.
    try:
        check_sizes(folder)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        configure(config)
        if quant and getattr(config, "quantization_config", None):
            raise _quantized_already(name)
        quantized = {"quantization_config": BitleanConfig(quant)} if quant else {}
        model, loading = auto_class.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **quantized,
        )
    except UserError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot load the model {name!r}: {cause}\nMODEL must be a hub name or a folder, with "
            f"safetensors weights, a tokenizer and an architecture that has a {head} head"
        ) from error
    fresh = [*loading["missing_keys"], *(mismatch[0] for mismatch in loading["mismatched_keys"])]
    return model, tokenizer, fresh


def _quantized_already(name: str) -> UserError:
    return UserError(f"{name!r} is quantized already: give --lora RANK, and no --quant")


def _check_body_is_pretrained(name: str, model: Any, fresh: list[str]) -> None:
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
    # A decoder's classifier reads the last token that is not this one.
    if getattr(model.config, "pad_token_id", None) is None or hasattr(model, "score"):
        model.config.pad_token_id = tokenizer.pad_token_id


def _grow_embeddings(name: str, tokenizer: Any, model: Any) -> int:
    """Return the number of new rows, which start at the mean of the others."""
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:  # it hashes characters, as CANINE does
        return 0
    if not isinstance(table, torch.nn.Embedding):
        return 0
    needed, rows = int(max(tokenizer.get_vocab().values())) + 1, len(table.weight)
    if needed <= rows:
        return 0
    layers = [table, model.get_output_embeddings() or table]
    if any(isinstance(layer.weight, QuantizedWeight) for layer in layers):
        raise UserError(
            f"the tokenizer of {name!r} has {needed:,} tokens, and its quantized embedding table "
            f"or head has {rows:,} rows and cannot grow: start from the float model"
        )
    model.resize_token_embeddings(needed)
    return needed - rows


def checked_max_length(wanted: int | None, pretrained: Pretrained, least: int) -> int:
    model, tokenizer = pretrained.model, pretrained.tokenizer
    limit = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(positions, "padding_idx", None)) is not None:
        limit -= padding + 1  # RoBERTa counts positions from after its padding id
    if wanted is None:
        return int(min(limit, tokenizer.model_max_length, _DEFAULT_MAX_LENGTH))
    if not least <= wanted <= limit:
        raise UserError(f"for this model, --max-length must be from {least} to {limit}")
    return wanted
