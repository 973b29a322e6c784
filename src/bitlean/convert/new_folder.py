"""Writing a folder so that it appears whole, or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bitlean.convert.files import flush

ADAPTER_FOLDER = "adapter"

# Left over from another model, these would be loaded along with the new one.
_MODEL_FILES = (
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
    f"{ADAPTER_FOLDER}/adapter_config.json",
    f"{ADAPTER_FOLDER}/labels.json",
    f"{ADAPTER_FOLDER}/adapter_model.safetensors",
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
    *("chat_template.jinja", "preprocessor_config.json"),
)


def check_replaceable(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file: name a folder")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise FileExistsError(f"{folder} is not empty: choose another folder, or add --overwrite")


@contextmanager
def new_model_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files then replace the model in `folder`. Other files stay."""
    made = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as work:
            yield Path(work)
            publish_model(Path(work), folder)
    finally:
        if made and not any(folder.iterdir()):
            folder.rmdir()


def publish_model(written: Path, folder: Path) -> None:
    """Move a complete model into a folder that may hold another."""
    files = [path for path in written.rglob("*") if path.is_file()]
    for path in files:
        flush(path)
    # The config leaves first and comes back last: a mix of two models must not load.
    configs = (folder / "config.json", folder / ADAPTER_FOLDER / "adapter_config.json")
    held_model = any(config.exists() for config in configs)
    (folder / "config.json").unlink(missing_ok=True)
    for pattern in _MODEL_FILES + _TOKENIZER_FILES * held_model:
        for stale in list(folder.glob(pattern)):
            if not (written / stale.relative_to(folder)).exists():
                stale.unlink()
                if stale.parent != folder and not any(stale.parent.iterdir()):
                    stale.parent.rmdir()
    for path in sorted(files, key=lambda path: path == written / "config.json"):
        target = folder / path.relative_to(written)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)


def copy_files(names: list[Path], source: Path, target: Path) -> None:
    for name in names:
        if not (target / name).exists():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)
