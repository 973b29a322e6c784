"""From a name to a Source: a folder, a model on the hub, a GGUF file, or an adapter on those."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bitlean.checkpoints import adapter
from bitlean.checkpoints.encoder_folder import (
    OPTIONS_KEY,
    OWN_FILE,
    RankFiles,
    SavedEncoder,
    SavedOptions,
    rank_file,
    read_ranks,
)
from bitlean.checkpoints.gguf.reading import read_gguf
from bitlean.checkpoints.source import Source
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
from bitlean.models import spec_of
from bitlean.models.layout import head_modules
from bitlean.tensorrt_llm.config import BERTConfig, as_transformers, has_ranks
from bitlean.text.tokenization import Tokenization, read_tokenization

Name = str | os.PathLike[str]

LANGUAGE_FAMILIES = ("llama", "qwen2", "qwen3", "gemma3_text")
_FILES = (*SIDE_FILES, *WEIGHT_FILES, *ADAPTER_FILES, OWN_FILE, "rank*.safetensors")


def is_gguf(name: Name) -> bool:
    path = Path(name).expanduser()
    if not path.is_file():
        return path.suffix.lower() == ".gguf" and not path.is_dir()
    with path.open("rb") as file:  # Ollama's have no extension
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def is_language_model(config: dict[str, Any]) -> bool:
    names = config.get("architectures") or ["ForCausalLM"]
    return config.get("model_type") in LANGUAGE_FAMILIES and "ForCausalLM" in str(names)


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
    return is_language_model(config) if config else _adapter_in(folder) is not None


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
    source = _from_folder(folder, path, read_json(path))
    # Few callers need a language model's head, and many checkpoints come without.
    if source.spec.head and source.spec.head.kind == "lm" and not _has_head(source):
        source.spec = replace(source.spec, head=None)
    return source


def open_decoder(name: Name, hub: HubOptions | None = None) -> Source:
    """A causal language model: a folder, a GGUF file, or an adapter that names one of those."""
    if is_gguf(name):
        return read_gguf(_gguf_path(name, hub))
    folder = model_folder(name, _FILES, hub)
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
    architectures = config.get("architectures") or ["ForCausalLM"]
    source = _from_folder(folder, path, config | {"architectures": architectures})
    if not all(block.is_causal for block in source.spec.blocks):
        raise NotImplementedError(f"{name} attends both ways, and cannot generate: use Encoder")
    return source


def config_path(folder: Path) -> Path:
    is_written_by_us = any((folder / file).is_file() for file in (OWN_FILE, rank_file(0)))
    return (folder if is_written_by_us else transformer_folder(folder)) / "config.json"


def _from_folder(folder: Path, path: Path, config: dict[str, Any]) -> Source:
    """`path` is that of its config."""
    with naming(path):
        with blaming(path):
            SavedOptions.read(config)  # which refuses a newer version before anything else
        method = (config.get("quantization_config") or {}).get("quant_method")
        if method not in (None, "bitlean", "bitsandbytes"):
            raise NotImplementedError(f"{folder} is quantized by {method}: load its float model")
        if is_sharded := has_ranks(config):
            config = as_transformers(BERTConfig.from_dict(config))
        spec = spec_of(config)
        ranks = config["mapping"]["tp_size"] if is_sharded else 1
        if ranks > 1:
            spec.shard(ranks)  # which refuses a number that does not fit
    text = partial(read_tokenization, folder, config)
    if (folder / OWN_FILE).is_file():
        return SavedEncoder(folder, config, spec, read_safetensors([folder / OWN_FILE]), text)
    if is_sharded:
        return RankFiles(folder, config, spec, read_ranks(folder, ranks), text)
    source = Source(folder, config, spec, read_safetensors(weight_files(path.parent)), text)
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


def _gguf_path(name: Name, hub: HubOptions | None) -> Path:
    if (path := Path(name).expanduser()).exists():
        return path
    if not isinstance(name, str) or name.count("/") < 2 or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"there is no {name}: give a path, or OWNER/MODEL/FILE on the hub")
    owner, model, file = name.split("/", 2)
    return model_folder(f"{owner}/{model}", (file,), hub) / file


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
