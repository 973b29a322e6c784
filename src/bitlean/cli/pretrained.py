"""Loading a Hugging Face model and its tokenizer for a fine-tune."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from bitlean.cli.messages import UserError, listed
from bitlean.cli.model_sizes import check_sizes
from bitlean.convert.hub import SIDE_FILES, WEIGHT_FILES, model_folder
from bitlean.integrations.transformers import BitleanConfig

_DEFAULT_MAX_LENGTH = 512

Row = dict[str, Any]


@dataclass(frozen=True)
class Pretrained:
    model: Any
    tokenizer: Any
    fresh: list[str]  # the weights that start at random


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
    # The libraries raise many kinds of error for a model that they cannot find or read.
    try:
        check_sizes(model_folder(name, SIDE_FILES + WEIGHT_FILES))
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        configure(config)
        quantized = _quantization(name, config, arguments)
        model, loading = auto_class.from_pretrained(
            name,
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
    _check_body_is_pretrained(name, model, fresh)
    _prepare_tokenizer(name, tokenizer, model)
    return Pretrained(model, tokenizer, fresh)


def _quantization(name: str, config: Any, arguments: Namespace) -> dict[str, Any]:
    if getattr(config, "quantization_config", None) and (arguments.quant or not arguments.lora):
        raise UserError(f"{name!r} is quantized already: give --lora RANK, and no --quant")
    return {"quantization_config": BitleanConfig(arguments.quant)} if arguments.quant else {}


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
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.pad_token_id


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
