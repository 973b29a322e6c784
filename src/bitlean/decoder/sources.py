"""Where a language model comes from: a folder, a GGUF file, or an adapter on one of those."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
from torch import Tensor

from bitlean.convert.files import (
    Checkpoint,
    CheckpointError,
    optional_json,
    read_json,
    weight_files,
)
from bitlean.convert.hub import SIDE_FILES, WEIGHT_FILES, HubOptions, model_folder
from bitlean.convert.new_folder import ADAPTER_FOLDER
from bitlean.decoder.adapter import with_adapter
from bitlean.encoder.chat_template import saved_template
from bitlean.encoder.folders import OPTIONS_KEY, naming
from bitlean.errors import require_extra
from bitlean.models import spec_of
from bitlean.models.layout import Entry, entries_of
from bitlean.models.spec import ModelSpec, Vocabulary
from bitlean.runtime.tokenization import Tokenization
from bitlean.runtime.weights import MissingTensorError, find_pieces

FAMILIES = ("llama", "qwen2", "qwen3", "gemma3_text")
_ADAPTER_CONFIG = "adapter_config.json"


@dataclass
class Source:
    config: dict[str, Any]
    spec: ModelSpec
    checkpoint: Checkpoint
    tokenization: Tokenization

    def pieces(self, entry: Entry) -> list[Tensor]:
        """As they are stored. A head that is the table of words has none."""
        head = self.spec.head and self.spec.head.steps[-1]
        if not (
            entry.module.role == "vocabulary" and isinstance(head, Vocabulary) and head.is_tied
        ):
            return find_pieces(self.checkpoint, self.spec, entry)
        # As in transformers, one that the checkpoint has holds, whatever the config says.
        try:
            (own,) = find_pieces(self.checkpoint, self.spec, entry)
        except MissingTensorError:
            return []
        (words,) = self.pieces(entries_of(self.spec)[0])
        return [] if own is words or (own.dtype == words.dtype and own.equal(words)) else [own]


def is_gguf(name: str | os.PathLike[str]) -> bool:
    path = Path(name).expanduser()
    if not path.is_file():
        return path.suffix.lower() == ".gguf" and not path.is_dir()
    with path.open("rb") as file:  # Ollama's have no extension
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def is_language_model(config: dict[str, Any]) -> bool:
    names = config.get("architectures") or ["ForCausalLM"]
    return config.get("model_type") in FAMILIES and "ForCausalLM" in str(names)


def generates(source: str, revision: str | None = None) -> bool:
    """Whether it is a model for Decoder, and not for Encoder."""
    if is_gguf(source):
        return True
    folder = model_folder(source, SIDE_FILES, HubOptions(revision))
    config = optional_json(folder / "config.json")
    # Only its name tells Qwen3-Reranker's first checkpoints from a language model.
    if (
        (folder / "modules.json").exists()
        or OPTIONS_KEY in config
        or "rerank" in Path(source).name.lower()
    ):
        return False
    has_adapter = any((folder / sub / _ADAPTER_CONFIG).exists() for sub in ("", ADAPTER_FOLDER))
    return is_language_model(config) if config else has_adapter


def open_source(name: str | os.PathLike[str], hub: HubOptions | None = None) -> Source:
    if is_gguf(name):
        return _from_gguf(name, hub)
    folder = model_folder(name, (*SIDE_FILES, *WEIGHT_FILES, "adapter_model.safetensors"), hub)
    if not (folder / "config.json").is_file() or (folder / _ADAPTER_CONFIG).is_file():
        return _from_adapter(folder, hub)
    config = read_json(path := folder / "config.json")
    if not is_language_model(config):
        kind = config.get("architectures") or config.get("model_type")
        raise NotImplementedError(
            f"{name} is a {kind}, and Decoder runs the language models of {', '.join(FAMILIES)}: "
            "use Encoder or transformers"
        )
    with naming(path):
        if (method := config.get("quantization_config", {}).get("quant_method")) not in (
            None,
            "bitlean",
        ):
            raise NotImplementedError(f"{name} is quantized by {method}: load its float model")
        spec = spec_of(config | {"architectures": ["ForCausalLM"]})
    if not all(block.is_causal for block in spec.blocks):
        raise NotImplementedError(f"{name} attends both ways, and cannot generate: use Encoder")
    checkpoint = Checkpoint(weight_files(folder))
    return Source(config, spec, checkpoint, _tokenization(folder, config))


def _from_gguf(name: str | os.PathLike[str], hub: HubOptions | None) -> Source:
    require_extra("gguf", "a GGUF file", "gguf")
    from bitlean.gguf.model import read_model

    if not (path := Path(name).expanduser()).exists():
        if not isinstance(name, str) or name.count("/") < 2 or name.startswith((".", "/", "~")):
            raise FileNotFoundError(
                f"there is no {name}: give a path, or OWNER/MODEL/FILE on the hub"
            )
        owner, model, file = name.split("/", 2)
        path = model_folder(f"{owner}/{model}", (file,), hub) / file
    config, checkpoint, tokenization = read_model(path)
    return Source(config, spec_of(config), checkpoint, tokenization)


def _from_adapter(folder: Path, hub: HubOptions | None) -> Source:
    """`finetune` keeps the tokenizer, which it may have given a template, above its adapter."""
    inner = folder if (folder / _ADAPTER_CONFIG).is_file() else folder / ADAPTER_FOLDER
    if not (path := inner / _ADAPTER_CONFIG).is_file():
        files = sorted(file.name for file in folder.glob("*.gguf"))
        remedy = f"name a file in it, such as {files[0]}" if files else "give a model's folder"
        raise FileNotFoundError(f"{folder} has no config.json: {remedy}")
    base = (settings := read_json(path)).get("base_model_name_or_path")
    if (
        not isinstance(base, str)
        or (Path(base) / _ADAPTER_CONFIG).is_file()
        or ((Path(base) / ADAPTER_FOLDER).is_dir() and not (Path(base) / "config.json").is_file())
    ):
        raise CheckpointError(f"{path} must name a whole model as its base_model_name_or_path")
    try:
        source = open_source(base, hub and hub._replace(revision=None))
    except FileNotFoundError as error:
        raise FileNotFoundError(f"the base model that {path} names is missing: {error}") from None
    with naming(path):
        source = replace(source, checkpoint=with_adapter(source.checkpoint, inner, settings))
    outer = inner.resolve().parent if inner.resolve().name == ADAPTER_FOLDER else inner
    own = next((place for place in (outer, inner) if (place / "tokenizer.json").is_file()), None)
    if own is None:
        return source
    tokenization = _tokenization(own, {})
    ends = tuple(dict.fromkeys(tokenization.end_ids + source.tokenization.end_ids))
    return replace(source, tokenization=tokenization._replace(end_ids=ends))


def _tokenization(folder: Path, config: dict[str, Any]) -> Tokenization:
    if not (path := folder / "tokenizer.json").is_file():
        raise FileNotFoundError(
            f"{folder} has no tokenizer.json: save its tokenizer there with transformers"
        )
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing more precise
        raise CheckpointError(f"cannot load {path}: {error}. Fetch it again") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    with naming(path := folder / "tokenizer_config.json"):
        settings = optional_json(folder / "special_tokens_map.json") | optional_json(path)
        special = {
            role: str(token["content"] if isinstance(token, dict) else token)
            for role in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := settings.get(role))
        }
        found = Tokenization(tokenizer, special, (), saved_template(folder))
    given = optional_json(folder / "generation_config.json").get("eos_token_id")
    ends = config.get("eos_token_id") if given is None else given
    ends = [*(ends if isinstance(ends, list) else [ends]), found.id_of("eos_token")]
    return found._replace(end_ids=tuple(dict.fromkeys(id for id in ends if type(id) is int)))
