"""Loading a Hugging Face model and its tokenizer."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bitlean.checkpoints.gguf.finding import is_gguf
from bitlean.checkpoints.opening import is_language_model, open_decoder
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.tensors import read_safetensors, weight_files
from bitlean.data.messages import listed
from bitlean.errors import UserError
from bitlean.files.hub import SIDE_FILES, WEIGHT_FILES, model_folder, transformer_folder
from bitlean.files.json_files import optional_json
from bitlean.models import text_model_of
from bitlean.nn.experts import FrozenExperts
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.numerics.rounding import round_stochastically
from bitlean.training.from_source import load_gguf, model_from, quantized_already

# Newer releases of transformers fetch kernels from the hub unless they are told not to.
NO_REMOTE_CODE = {"use_kernels": False, "trust_remote_code": False, "use_safetensors": True}
_DEFAULT_MAX_LENGTH = 512


@dataclass
class Pretrained:
    model: Any
    tokenizer: Any
    fresh: list[str]  # the weights that start at random
    added_rows: int  # of the embedding table, for a tokenizer that was larger
    folder: Path
    dtype: str  # that its weights are stored in, if that has 16 bits, and else "float32"

    @property
    def has_trained_head(self) -> bool:
        """Many checkpoints lack a pooler that their task never reads."""
        return all("pooler." in key for key in self.fresh)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Their advice is for those who call them themselves."""
    from transformers import logging as theirs

    loggers = [logging.getLogger(name) for name in ("transformers", "sentence_transformers")]
    levels, has_bars = [logger.level for logger in loggers], theirs.is_progress_bar_enabled()
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    theirs.disable_progress_bar()
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        if has_bars:
            theirs.enable_progress_bar()


def load_pretrained(
    name: str, head: str, configure: Callable[[Any], None] | None = None, quant: str | None = None
) -> Pretrained:
    """`head` is the end of an auto class's name, such as "ForCausalLM"."""
    fresh: list[str] = []
    if is_gguf(name):
        folder, (model, tokenizer) = Path(name), load_gguf(name, head, configure, quant)
    else:
        folder = _folder_of(name)
        model, tokenizer, fresh = _load(name, transformer_folder(folder), head, configure, quant)
    model.name_or_path = model.config.name_or_path = name  # an adapter records it
    _check_body_is_pretrained(name, model, fresh)
    _prepare_tokenizer(name, tokenizer, model, fresh)
    added_rows = _grow_embeddings(name, tokenizer, model)
    return Pretrained(model, tokenizer, fresh, added_rows, folder, _stored_dtype(folder))


def _stored_dtype(folder: Path) -> str:
    """By the files themselves, since a config often names another."""
    if not folder.is_dir():
        return "float32"
    tensors = read_safetensors(weight_files(transformer_folder(folder))).values()
    kinds = {tensor.kind for tensor in tensors if len(tensor.shape) == 2} - {"int64"}
    return kinds.pop() if kinds in ({"bfloat16"}, {"float16"}) else "float32"


@torch.no_grad()
def narrowed(model: Any, dtype: torch.dtype) -> Any:
    """Rounds in place, and at random: to the nearest, each small change would be lost."""
    params = list(model.parameters())
    if dtype is torch.float32 or max(p.abs().max() for p in params) > torch.finfo(dtype).max / 2:
        return model
    generator = torch.Generator().manual_seed(0)
    for param in params:
        noise = torch.randint(2**16, param.shape, generator=generator, dtype=torch.int32)
        param.data = round_stochastically(param.data, dtype, noise.to(param.device))
    model.config.dtype = dtype
    return model


def _folder_of(name: str) -> Path:
    if Path(name).is_file() or (
        name.startswith((".", "/", "~")) and not Path(name).expanduser().is_dir()
    ):
        raise UserError(
            f"{name} is no folder. MODEL comes first: a model's folder, or its hub name"
        )
    return model_folder(name, SIDE_FILES + WEIGHT_FILES)


def _load(
    name: str, folder: Path, head: str, configure: Callable[[Any], None] | None, quant: str | None
) -> tuple[Any, Any, list[str]]:
    import transformers

    from bitlean.integrations.transformers import BitleanConfig
    from bitlean.integrations.transformers.model_sizes import check_sizes

    # The libraries raise many kinds of error for a model that they cannot read.
    try:
        check_sizes(folder)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if quant and getattr(config, "quantization_config", None):
            raise quantized_already(name)
        if head == "ForCausalLM" and (source := _own_source(folder, quant)):
            model = model_from(source, config.get_text_config(), configure, quant, len(tokenizer))
            if (folder / "generation_config.json").is_file():
                model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
            return model, tokenizer, []
        if configure:
            configure(config)
        model, loading = getattr(transformers, f"AutoModel{head}").from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **NO_REMOTE_CODE,
            **{"quantization_config": BitleanConfig(quant)} if quant else {},
        )
    except UserError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot load the model {name!r}: {cause}\nMODEL must be a hub name or a folder, with "
            f"safetensors weights, a tokenizer and an architecture that AutoModel{head} has"
        ) from error
    fresh = [*loading["missing_keys"], *(mismatch[0] for mismatch in loading["mismatched_keys"])]
    return model, tokenizer, fresh


def _own_source(folder: Path, quant: str | None) -> Source | None:
    """Where transformers would hold floats beside the result, or more than the text model, or
    would need another library for the weights."""
    config = optional_json(folder / "config.json")
    method = (config.get("quantization_config") or {}).get("quant_method")
    is_foreign = method not in (None, "bitlean", "bitsandbytes")
    if is_language_model(config) and (quant or is_foreign or text_model_of(config)):
        with suppress(NotImplementedError):  # it has a setting that only transformers follows
            return open_decoder(folder)
    return None


def is_quantized(model: Any) -> bool:
    is_ours = any(isinstance(weight, QuantizedWeight) for weight in model.parameters())
    is_ours |= any(isinstance(module, FrozenExperts) for module in model.modules())
    return is_ours or bool(getattr(model.config, "quantization_config", None))


def _check_body_is_pretrained(name: str, model: Any, fresh: list[str]) -> None:
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    if body := sorted(key for key in fresh if key.startswith(prefix) and "pooler." not in key):
        raise UserError(
            f"the weights of {name!r} do not fit its config.json: {listed(body, limit=2)} would "
            "start at random. Fetch or export the model again"
        )


def _prepare_tokenizer(name: str, tokenizer: Any, model: Any, fresh: list[str]) -> None:
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name!r} has no tokenizer files: save its tokenizer beside the model")
    # A decoder's classifier reads the last token that is not padding, and a trained one goes on so.
    own_pad = getattr(model.config, "pad_token_id", None)
    if hasattr(model, "score") and not fresh and own_pad in tokenizer.added_tokens_decoder:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(own_pad)
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise UserError(
                f"the tokenizer of {name!r} has no pad_token: set one and save it again"
            )
        tokenizer.pad_token = tokenizer.eos_token
    if own_pad is None or hasattr(model, "score"):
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


def _positions(pretrained: Pretrained) -> int:
    model, tokenizer = pretrained.model, pretrained.tokenizer
    limit = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(positions, "padding_idx", None)) is not None:
        limit -= padding + 1  # RoBERTa counts positions from after its padding id
    return int(limit)


def own_max_length(pretrained: Pretrained) -> int:
    """The tokens that the model reads of a text as it is."""
    return min(_positions(pretrained), int(pretrained.tokenizer.model_max_length))


def checked_max_length(wanted: int | None, pretrained: Pretrained, least: int) -> int:
    if wanted is None:
        return min(own_max_length(pretrained), _DEFAULT_MAX_LENGTH)
    if not least <= wanted <= (limit := _positions(pretrained)):
        raise UserError(f"for this model, --max-length must be from {least} to {limit}")
    return wanted
