"""Finding a model's folder, on disk or on the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any

# What goes with a model's weights: its configs, its tokenizer, sentence-transformers' modules.
SIDE_FILES = (
    *(
        "*.json",
        "*.txt",
        "*.model",
        "*.spm",
        "*.codes",
        "*.tiktoken",
        "*.jinja",
        "LICENSE*",
        "NOTICE*",
    ),
    *("additional_chat_templates/*.jinja", "*_Dense*/model.safetensors"),
)
WEIGHT_FILES = ("model.safetensors", "model*-of-*.safetensors")
_EXPORTS = ("onnx/*", "openvino/*", "coreml/*", "original/*")


def model_folder(name: str | os.PathLike[str], patterns: tuple[str, ...]) -> Path:
    """Return the folder of that name, or download these files of the hub's model of that name."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if not isinstance(name, str) or folder.exists() or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"{name} is no folder: give a model's folder, or its hub name")
    from huggingface_hub import snapshot_download  # slow to import
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Stays hidden while the files turn out to be in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    try:
        return Path(
            snapshot_download(
                name,
                allow_patterns=list(patterns),
                ignore_patterns=list(_EXPORTS),
                tqdm_class=LateBar,
            )
        )
    except Exception as error:  # its errors have no common class
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name!r} is no folder, and the hub did not give it ({cause}): check the name and the "
            "network"
        ) from error


def side_files(folder: Path) -> list[Path]:
    """Relative to the folder, and apart from those that describe its weights."""
    modules = [path for path in folder.glob("[0-9]*_*") if path.is_dir()]
    found = [path for p in SIDE_FILES for path in folder.glob(p)]
    found += [path for module in modules for path in module.glob("*.json")]
    names = {path.relative_to(folder) for path in found if path.is_file()}
    return sorted(n for n in names if n != Path("config.json") and not n.match("*.index.json"))
