"""From a name to a GGUF file: a path, OWNER/MODEL/FILE, or OWNER/MODEL:TYPE on the hub."""

import glob
import os
import re
from pathlib import Path, PurePosixPath

from bitlean.checkpoints.gguf.reading import PART
from bitlean.files.hub import HubOptions, files_of, model_folder

_WITH_TYPE = re.compile(r"(\w[\w.-]*/[\w.-]+):([\w.-]+)")
_TYPE = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32)|MXFP4\w*))$", re.IGNORECASE)


def is_gguf(name: str | os.PathLike[str]) -> bool:
    path = Path(name).expanduser()
    if not path.is_file():
        is_named_so = path.suffix.lower() == ".gguf" or bool(_WITH_TYPE.fullmatch(str(name)))
        return is_named_so and not path.is_dir()
    with path.open("rb") as file:  # Ollama's have no extension
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def gguf_path(name: str | os.PathLike[str], hub: HubOptions | None) -> Path:
    if (path := Path(name).expanduser()).exists():
        return path
    if isinstance(name, str) and (match := _WITH_TYPE.fullmatch(name)):
        return chosen_file(match[1], models_in(match[1], hub), match[2], hub)
    if not isinstance(name, str) or name.count("/") < 2 or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"there is no {name}: give a path, or OWNER/MODEL/FILE on the hub")
    owner, model, file = name.split("/", 2)
    return _fetched(f"{owner}/{model}", file, hub)


def models_in(repository: str, hub: HubOptions | None) -> list[str]:
    """Its GGUF files, with only the first part of each, and without those for images."""
    files = (PurePosixPath(file) for file in files_of(repository, hub))
    return [
        str(file)
        for file in files
        if file.suffix.lower() == ".gguf"
        and not re.search("mmproj|imatrix", file.name, re.IGNORECASE)
        and (not PART.search(file.name) or "-00001-of-" in file.name)
    ]


def chosen_file(
    repository: str, files: list[str], wanted: str | None, hub: HubOptions | None
) -> Path:
    """That of the wanted type, or the only one."""
    matching = [file for file in files if not wanted or _type_of(file) == wanted.upper()]
    if len(matching) == 1:
        return _fetched(repository, matching[0], hub)
    if not files:
        raise FileNotFoundError(f"{repository} has no GGUF file: leave out :{wanted}")
    types = list(map(_type_of, files))
    choices = sorted(
        f"{repository}:{type}" if type and types.count(type) == 1 else f"{repository}/{file}"
        for file, type in zip(files, types, strict=True)
    )
    problem = "several GGUF files" if matching else f"no file in {wanted}"
    raise FileNotFoundError(
        f"{repository} has {problem}. Name one of these:\n  " + "\n  ".join(choices)
    )


def _type_of(file: str) -> str | None:
    match = _TYPE.search(PurePosixPath(PART.sub("", file)).stem)
    return match[1].upper() if match else None


def _fetched(repository: str, file: str, hub: HubOptions | None) -> Path:
    """With all of its parts."""
    return model_folder(repository, (PART.sub(r"-*-of-\1", glob.escape(file)),), hub) / file
