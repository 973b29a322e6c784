"""A model's folder: which of its files a new model replaces."""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from bitlean.files.atomic import contents, replacing_files

FINETUNE_RECORD = "bitlean_finetune.json"
ADAPTER_FOLDER, PLOTS_FOLDER = "adapter", "report"
CARD_NAMES = ("README.md", "bitlean_model_card.md")
CARD_MARK = "<!-- bitlean finetune replaces this file with the model, while this line is in it. -->"

# Left over from another model, these would be loaded along with the new one.
_MODEL_FILES = (
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
    f"{ADAPTER_FOLDER}/adapter_config.json",
    f"{ADAPTER_FOLDER}/labels.json",
    f"{ADAPTER_FOLDER}/adapter_model.safetensors",
    f"{ADAPTER_FOLDER}/tokenizer*.json",
    f"{ADAPTER_FOLDER}/chat_template.jinja",
    FINETUNE_RECORD,
    f"{PLOTS_FOLDER}/loss.svg",
    f"{PLOTS_FOLDER}/confusion.svg",
    "config.json",
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "generation_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "encoder.safetensors",
    "rank[0-9]*.safetensors",
)
_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "preprocessor_config.json", "additional_chat_templates/*.jinja"),
)


def check_replaceable(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file: name a folder")
    if contents(folder) and not overwrite:
        raise FileExistsError(f"{folder} is not empty: choose another folder, or add --overwrite")


def new_model_folder(folder: Path) -> AbstractContextManager[Path]:
    """Yield an empty folder, whose files then replace the model in `folder`. Other files stay."""
    return replacing_files(folder, lambda: _model_files(folder))


def _model_files(folder: Path) -> list[Path]:
    configs = (folder / "config.json", folder / ADAPTER_FOLDER / "adapter_config.json")
    held_model = any(config.exists() for config in configs)
    patterns = _MODEL_FILES + _TOKENIZER_FILES if held_model else _MODEL_FILES
    cards = [folder / name for name in CARD_NAMES if is_own_card(folder / name)]
    return [*cards, *(path for pattern in patterns for path in folder.glob(pattern))]


def is_own_card(path: Path) -> bool:
    return path.is_file() and CARD_MARK.encode() in path.read_bytes()


def copy_files(names: list[Path], source: Path, target: Path) -> None:
    for name in names:
        if not (target / name).exists():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)
