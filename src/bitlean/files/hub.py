"""Finding a model's folder, on disk or on the Hugging Face hub."""

import errno
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from bitlean.files.json_files import read_json

# What goes with a model's weights: its configs, its tokenizer, sentence-transformers' modules.
_TEXT_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "*.jinja")
SIDE_FILES = (
    *_TEXT_FILES,
    *("LICENSE*", "NOTICE*", "additional_chat_templates/*.jinja"),
    *("*_Dense*/model.safetensors", "*_LayerNorm*/model.safetensors"),
)
WEIGHT_FILES = ("model.safetensors", "model*-of-*.safetensors", "0_*/model*.safetensors")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter/adapter_model.safetensors")
_EXPORTS = ("onnx/*", "openvino/*", "coreml/*", "original/*")
# A model loads without these, and gives other results.
_OPTIONAL_FILES = ("modules.json", "tokenizer_config.json")
_OPTIONAL_WITH_MODULES = ("sentence_bert_config.json", "config_sentence_transformers.json")


class HubOptions(NamedTuple):
    revision: str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    token: str | bool | None = None
    local_files_only: bool = False


def model_folder(
    name: str | os.PathLike[str],
    patterns: tuple[str, ...],
    options: HubOptions | None = None,
    *,
    whole: bool = False,
) -> Path:
    """Return the folder of that name, or download these files of the hub's model of that name.

    Without the hub, the cache serves. With `whole`, only if it is known to lack no side file.
    """
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if not isinstance(name, str) or folder.exists() or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"{name} is no folder: give a model's folder, or its hub name")
    from huggingface_hub import HfApi, constants  # slow to import

    options = options or HubOptions()
    failure: Exception | None = None
    # The client's errors have no common class.
    if not options.local_files_only:
        try:
            # snapshot_download asks this too, but would wait for ever.
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            HfApi().model_info(
                name, revision=options.revision, token=options.token, timeout=timeout
            )
            folder = _snapshot(name, patterns, options)
            if whole:
                _look_for_missing(name, folder, options)
            return folder
        except Exception as error:
            failure = error
    try:
        folder = _snapshot(name, patterns, options._replace(local_files_only=True))
    except Exception as error:
        raise FileNotFoundError(_explained(name, failure or error)) from failure or error
    if whole and (missing := _unknown_files(name, folder)):
        raise FileNotFoundError(
            f"the cache may hold only a part of {name!r}, without its {missing[0]}: load it once "
            f"with the hub in reach, or give {folder} to take that as it is"
            + (f". {_explained(name, failure)}" if failure else "")
        ) from failure
    if failure and not any(folder.glob("**/*.safetensors")) and WEIGHT_FILES[0] in patterns:
        raise FileNotFoundError(_explained(name, failure)) from failure
    return folder


def files_of(name: str, options: HubOptions | None = None) -> list[str]:
    """Those of the hub's model of that name. Without the hub, those that the cache has of it."""
    from huggingface_hub import HfApi, constants

    options = options or HubOptions()
    if not options.local_files_only:
        with suppress(Exception):  # `model_folder` then says why
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            info = HfApi().model_info(
                name, revision=options.revision, token=options.token, timeout=timeout
            )
            return [file.rfilename for file in info.siblings or ()]
    folder = model_folder(name, ("config.json",), options)
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _snapshot(name: str, patterns: tuple[str, ...], options: HubOptions) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Stays hidden while the files turn out to be in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    return Path(
        snapshot_download(
            name,
            allow_patterns=list(patterns),
            ignore_patterns=list(_EXPORTS),
            tqdm_class=LateBar,
            **options._asdict(),
        )
    )


def _unknown_files(name: str, snapshot: Path) -> list[str]:
    """Those that the cache lacks and the hub may have. transformers fetches only what it reads."""
    import huggingface_hub as hub

    place: dict[str, Any] = {"revision": snapshot.name, "cache_dir": snapshot.parents[2]}
    # Newer clients keep the hub's list of files, and have checked the snapshot against it.
    with suppress(Exception):
        hub.get_cached_repo_tree(name, **place)
        return []
    files = list(_OPTIONAL_FILES)
    if (snapshot / "modules.json").is_file():
        files += _OPTIONAL_WITH_MODULES
    return [file for file in files if hub.try_to_load_from_cache(name, file, **place) is None]


def _look_for_missing(name: str, snapshot: Path, options: HubOptions) -> None:
    """An older client then notes in its cache that the hub has none either."""
    from huggingface_hub import errors, hf_hub_download

    for file in _unknown_files(name, snapshot):
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(name, file, **options._asdict())


def _explained(name: str, error: BaseException) -> str:
    """In the hub's own words, which say where to ask for access, or how long to wait."""
    while not hasattr(error, "response") and hasattr(error.__cause__, "response"):
        error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    remedy = {
        401: "Check the name; a gated or private model needs `hf auth login` or a token",
        403: "Ask for access on the model's page, and use that account's token",
        404: "Check the name and the revision",
        429: "Wait, or use `hf auth login` or a token for a higher limit",
    }.get(status or 0, "Check the name and the network")
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        remedy = "Make room in the cache, or set HF_HOME to a folder that can be written"
    cause = " ".join(str(error).split()).removesuffix(".") or type(error).__name__
    return f"{name!r} is no folder, and the hub did not give it ({cause}). {remedy}"


def transformer_folder(folder: Path) -> Path:
    """Early sentence-transformers kept the model and its tokenizer in a subfolder."""
    modules = read_json(path, list) if (path := folder / "modules.json").is_file() else []
    name = modules[0].get("path") if modules and isinstance(modules[0], dict) else None
    is_plain = isinstance(name, str) and name != ".." and Path(name).name == name
    return folder / str(name) if is_plain and (folder / str(name)).is_dir() else folder


def side_files(folder: Path) -> list[Path]:
    """Relative to the folder, and apart from those that describe its weights."""
    modules = [path for path in folder.glob("[0-9]*_*") if path.is_dir()]
    found = [path for p in SIDE_FILES for path in folder.glob(p)]
    found += [path for module in modules for p in _TEXT_FILES for path in module.glob(p)]
    names = {path.relative_to(folder) for path in found if path.is_file()}
    return sorted(n for n in names if n != Path("config.json") and not n.match("*.index.json"))
