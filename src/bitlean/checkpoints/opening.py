"""From a name to a Source: a folder, a model on the hub, a GGUF file, or an adapter on those."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bitlean.checkpoints import adapter, foreign
from bitlean.checkpoints.encoder_folder import (
    OPTIONS_KEY,
    OWN_FILE,
    RankFiles,
    SavedEncoder,
    SavedOptions,
    rank_file,
    read_ranks,
)
from bitlean.checkpoints.experts import with_stacked_experts
from bitlean.checkpoints.gguf.finding import chosen_file, gguf_path, is_gguf, models_in
from bitlean.checkpoints.gguf.reading import read_gguf
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.static import is_static, read_static
from bitlean.checkpoints.tensors import MissingTensorError, read_safetensors, weight_files
from bitlean.errors import CheckpointError, blaming, naming
from bitlean.files.hub import (
    ADAPTER_FILES,
    SIDE_FILES,
    WEIGHT_FILES,
    HubOptions,
    model_folder,
    transformer_folder,
)
from bitlean.files.json_files import optional_json, read_json
from bitlean.files.new_folder import ADAPTER_FOLDER
from bitlean.models import ENCODER_FAMILIES, LANGUAGE_FAMILIES, Families, spec_of, text_model_of
from bitlean.models.layout import head_modules
from bitlean.tensorrt_llm.config import BERTConfig, as_transformers, has_ranks
from bitlean.text.tokenization import Tokenization, read_tokenization

Name = str | os.PathLike[str]

log = logging.getLogger(__name__)

_FILES = (*SIDE_FILES, *WEIGHT_FILES, *ADAPTER_FILES, OWN_FILE, "rank*.safetensors")


def is_language_model(config: dict[str, Any]) -> bool:
    config = text_model_of(config) or config
    names = config.get("architectures") or ["ForCausalLM"]
    return str(config.get("model_type")) in LANGUAGE_FAMILIES and "ForCausalLM" in str(names)


def generates(name: str, revision: str | None = None) -> bool:
    """Whether it is a model for Decoder, and not for Encoder."""
    if is_gguf(name):
        return True
    folder = model_folder(name, SIDE_FILES, HubOptions(revision))
    config = optional_json(folder / "config.json")
    # Only its name tells Qwen3-Reranker's first checkpoints from a language model.
    is_reranker = "rerank" in Path(name).name.lower()
    if (folder / "modules.json").exists() or OPTIONS_KEY in config or is_reranker:
        return False
    if config:
        return is_language_model(config)
    return bool(_adapter_in(folder) or _gguf_models(name, folder, HubOptions(revision)))


def open_encoder(name: Name, hub: HubOptions | None = None) -> Source:
    """A folder of transformers, sentence-transformers, TensorRT-LLM or Encoder."""
    if is_gguf(name):
        raise NotImplementedError(
            f"{name} is a GGUF file, which only generates: use Decoder, or bitlean chat"
        )
    folder = model_folder(name, _FILES, hub, whole=True)
    if not (path := config_path(folder)).is_file():
        remedy = "merge its adapter first" if _adapter_in(folder) else "give the folder of a model"
        raise FileNotFoundError(f"{folder} has no config.json: {remedy}")
    if is_static(folder, config := read_json(path)) and not (folder / OWN_FILE).is_file():
        return read_static(folder, config)
    source = _from_folder(folder, path, config, ENCODER_FAMILIES)
    # Few callers need a language model's head, and many checkpoints come without.
    if source.spec.head and source.spec.head.kind == "lm" and not _has_head(source):
        source.spec = replace(source.spec, head=None)
    return source


def open_decoder(name: Name, hub: HubOptions | None = None) -> Source:
    """A causal language model: a folder, a GGUF file, or an adapter that names one of those."""
    if is_gguf(name):
        return read_gguf(gguf_path(name, hub))
    folder = model_folder(name, _FILES, hub)
    if files := _gguf_models(name, folder, hub):
        return read_gguf(chosen_file(str(name), files, None, hub))
    if not (path := folder / "config.json").is_file():
        return _from_adapter(folder, hub)
    if (folder / adapter.CONFIG_FILE).is_file() and not any(folder.glob("model*.safetensors")):
        return _from_adapter(folder, hub)
    if not is_language_model(config := read_json(path)):
        kind = config.get("architectures") or config.get("model_type")
        raise NotImplementedError(
            f"{name} is a {kind}, and Decoder runs the language models of "
            f"{', '.join(LANGUAGE_FAMILIES)}: use Encoder or transformers"
        )
    if OPTIONS_KEY in config:
        raise NotImplementedError(f"{name} was saved by Encoder: give the model that it came from")
    with naming(path):
        if (config.get("quantization_config") or {}).get("quant_method") == "bitsandbytes":
            raise NotImplementedError(f"{name} is quantized by bitsandbytes: load its float model")
    if text_model := text_model_of(config):
        log.warning(f"{name} is multimodal, and only its text model is loaded.")
        config = text_model
    architectures = config.get("architectures") or ["ForCausalLM"]
    source = _from_folder(
        folder, path, config | {"architectures": architectures}, LANGUAGE_FAMILIES
    )
    if not source.spec.is_causal:
        raise NotImplementedError(f"{name} attends both ways, and cannot generate: use Encoder")
    return source


def open_adapter(
    name: Name, base: Source, hub: HubOptions | None = None
) -> tuple[adapter.Adapter, Tokenization]:
    """One that is to run beside its base. It may have a template and settings of its own."""
    if not (folder := _adapter_in(model_folder(name, _FILES, hub))):
        raise FileNotFoundError(
            f"{name} has no {adapter.CONFIG_FILE}: give a folder of PEFT, or of finetune --lora"
        )
    return adapter.unmerged(base, folder), _tokenization_of_adapter(folder, base)


def config_path(folder: Path) -> Path:
    is_written_by_us = any((folder / file).is_file() for file in (OWN_FILE, rank_file(0)))
    return (folder if is_written_by_us else transformer_folder(folder)) / "config.json"


def _from_folder(folder: Path, path: Path, config: dict[str, Any], families: Families) -> Source:
    """`path` is that of its config."""
    with naming(path):
        with blaming(path):
            SavedOptions.read(config)  # which refuses a newer version before anything else
        method = (config.get("quantization_config") or {}).get("quant_method")
        if method not in (None, "bitlean", "bitsandbytes", "mxfp4", *foreign.METHODS):
            raise NotImplementedError(f"{folder} is quantized by {method}: load its float model")
        if is_sharded := has_ranks(config):
            config = as_transformers(BERTConfig.from_dict(config))
        spec = spec_of(config, families)
        ranks = config["mapping"]["tp_size"] if is_sharded else 1
        if ranks > 1:
            spec.shard(ranks)  # which refuses a number that does not fit
    text = partial(read_tokenization, folder, config)
    if (folder / OWN_FILE).is_file():
        return SavedEncoder(folder, config, spec, read_safetensors([folder / OWN_FILE]), text)
    if is_sharded:
        return RankFiles(folder, config, spec, read_ranks(folder, ranks), text)
    tensors = read_safetensors(weight_files(path.parent))
    if method in foreign.METHODS:
        with naming(path):
            tensors = foreign.decoded(tensors, config["quantization_config"])
    source = Source(folder, config, spec, with_stacked_experts(spec, tensors), text)
    # transformers loads an adapter that lies beside the weights.
    has_adapter = (path.parent / adapter.CONFIG_FILE).is_file()
    return adapter.with_adapter(source, path.parent) if has_adapter else source


def _has_head(source: Source) -> bool:
    try:
        for module in head_modules(source.spec):
            for entry in module.entries():
                if not source.is_tied(entry):
                    source.find(entry)
    except MissingTensorError:
        return False
    return True


def _gguf_models(name: Name, folder: Path, hub: HubOptions | None) -> list[str]:
    """Those of a repository on the hub that has no other weights."""
    if Path(name).expanduser().is_dir() or any(folder.glob("**/*.safetensors")):
        return []
    return models_in(str(name), hub)


def _adapter_in(folder: Path) -> Path | None:
    """PEFT saves one in the folder itself, and `finetune` in a subfolder."""
    places = folder, folder / ADAPTER_FOLDER
    return next((place for place in places if (place / adapter.CONFIG_FILE).is_file()), None)


def _from_adapter(folder: Path, hub: HubOptions | None) -> Source:
    if not (inner := _adapter_in(folder)):
        files = sorted(file.name for file in folder.glob("*.gguf"))
        remedy = f"name a file in it, such as {files[0]}" if files else "give a model's folder"
        raise FileNotFoundError(f"{folder} has no config.json: {remedy}")
    settings = read_json(path := inner / adapter.CONFIG_FILE)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not isinstance(name, str) or (
        _adapter_in(Path(name)) and not any(Path(name).glob("model*.safetensors"))
    ):
        raise CheckpointError(f"{path} must name a whole model as its base_model_name_or_path")
    try:
        base = open_decoder(
            name, (hub or HubOptions())._replace(revision=revision and str(revision))
        )
    except FileNotFoundError as error:
        raise FileNotFoundError(f"the base model that {path} names is missing: {error}") from None
    text = partial(_tokenization_of_adapter, inner, base)
    return replace(adapter.with_adapter(base, inner), path=folder, read_tokenization=text)


def _tokenization_of_adapter(folder: Path, base: Source) -> Tokenization:
    """`finetune` keeps the tokenizer, which it may have given a template, above its adapter."""
    outer = folder.resolve().parent if folder.resolve().name == ADAPTER_FOLDER else folder
    own = next((place for place in (outer, folder) if (place / "tokenizer.json").is_file()), None)
    if own is None:
        return base.tokenization
    found, inherited = read_tokenization(own, base.config), base.tokenization
    end_ids = tuple(dict.fromkeys(found.end_ids + inherited.end_ids))
    return found._replace(end_ids=end_ids, generation=found.generation or inherited.generation)
