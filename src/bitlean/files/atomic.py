"""The one way to write: under a hidden name, then renamed. A kill leaves the old or the new.

A rename moves one file, and a model has several. So for a moment each of their names is a link
through `live`, itself a link to the old files. One rename turns `live` to the new files, which then
take the places of their links. Unlike a swap of whole folders, this works in a mount point and in
the current directory, and leaves other files alone.
"""

import errno
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock

_PREFIX = ".unfinished-"
_STAGE = re.compile(rf"{re.escape(_PREFIX)}[\w-]+[/\\]new[/\\]?")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors, tokenizers and torch.save pass on the system's error only as text, if at all.
_FAILED_WRITE = re.compile(r"\(os error (\d+)\)|inline_container|PytorchStreamWriter|basic_ios")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write to, whose file then takes the place of `path`."""
    with writing(path), _workspace(path.parent, path.name) as work:
        yield (written := work / "new" / path.name)
        commit(written, path)


@contextmanager
def replacing_files(folder: Path, outdated: Callable[[], Iterable[Path]]) -> Iterator[Path]:
    """Yield an empty folder. At one instant its files enter `folder`, and the outdated ones go."""
    made = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with writing(folder), _workspace(folder) as work:
            yield work / "new"
            _flush(work / "new")
            names = {*_files_in(work / "new"), *(path.relative_to(folder) for path in outdated())}
            _switch(work, sorted(names))
    finally:
        if made and not any(folder.iterdir()):
            folder.rmdir()


def commit(written: Path, target: Path) -> Path:
    """Give a complete file or folder its name, once it is on the disk."""
    _flush(written)
    return written.replace(target)


def contents(folder: Path) -> set[Path]:
    """What the folder holds, once a write that was killed has been finished or undone."""
    if not folder.is_dir():
        return set()
    _sweep(folder, "")
    return {path for path in folder.iterdir() if not path.name.startswith(_PREFIX)}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn each library's way to report a full disk into an OSError that names the file."""
    try:
        yield
    except NoRoomError:
        raise
    except Exception as error:
        if isinstance(error, OSError):
            number = error.errno
            path = error.filename2 or error.filename or path
        elif found := _FAILED_WRITE.search(str(error)):
            number = int(found[1]) if found[1] else None
        else:
            raise
        if number in _NO_ROOM:
            cause = os.strerror(number)
        elif number is None and not isinstance(error, OSError):
            cause = "the disk may be full"
        else:
            raise
        shown = _STAGE.sub("", str(path))
        raise NoRoomError(number or errno.ENOSPC, cause, shown) from error


class NoRoomError(OSError):
    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}. Free some space, and try again"


@contextmanager
def _workspace(folder: Path, name: str = "") -> Iterator[Path]:
    _sweep(folder, name)
    (work := folder / f"{_prefix(name)}{os.urandom(6).hex()}").mkdir()
    try:
        with _lock(work):
            (work / "new").mkdir()
            try:
                yield work
            finally:
                _settle(work)
    finally:
        _remove(work)


def _lock(work: Path) -> "BaseFileLock":
    """Its writer holds it, so that no other process takes the workspace for a leftover."""
    from filelock import FileLock  # slow to import, and only writers need it

    return FileLock(work / "lock")


def _prefix(name: str) -> str:
    return f"{_PREFIX}{zlib.crc32(os.fsencode(name)):08x}-"


def _sweep(folder: Path, name: str) -> None:
    for new in list(folder.glob(f"{_prefix(name)}*/new")):
        with suppress(OSError):  # its writer is alive, or another user
            with _lock(new.parent).acquire(blocking=False):
                _settle(new.parent)
            _remove(new.parent)


def _switch(work: Path, names: list[Path]) -> None:
    folder = work.parent
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, where a file must go: move it")
    try:
        (work / "old").mkdir()
        (work / "live").symlink_to("old", target_is_directory=True)
        for name in names:
            if (folder / name).exists():
                (work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
                (work / "old" / name).hardlink_to((folder / name).resolve())
    except OSError:
        _switch_without_links(work, names)
        return
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _point(folder / name, _link_text(work, name), work)
    _point(work / "live", "new", work)


def _switch_without_links(work: Path, names: list[Path]) -> None:
    """On FAT, say. The config leaves first and comes back last, so that a mix does not load."""
    (work.parent / "config.json").unlink(missing_ok=True)
    for name in sorted(names, key=lambda name: name == Path("config.json")):
        if (work / "new" / name).exists():
            (work.parent / name).parent.mkdir(parents=True, exist_ok=True)
            (work / "new" / name).replace(work.parent / name)
        else:
            (work.parent / name).unlink(missing_ok=True)
            _prune(work.parent, name)


def _link_text(work: Path, name: Path) -> str:
    return os.path.relpath(work.resolve() / "live" / name, (work.parent / name).parent.resolve())


def _point(link: Path, text: str, work: Path) -> None:
    (work / "link").symlink_to(text, target_is_directory=link == work / "live")
    (work / "link").replace(link)


def _settle(work: Path) -> None:
    """Put the files that are live in the places of their links."""
    if (work / "live").is_symlink():
        for name in {*_files_in(work / "old"), *_files_in(work / "new")}:
            path = work.parent / name
            if path.is_symlink() and str(path.readlink()) == _link_text(work, name):
                if path.exists():
                    (work / "live" / name).replace(path)
                else:
                    path.unlink()
            _prune(work.parent, name)
        (work / "live").unlink()


def _remove(work: Path) -> None:
    if not (work / "live").is_symlink():  # else links may still lead into it
        shutil.rmtree(work, ignore_errors=True)


def _prune(folder: Path, name: Path) -> None:
    for parent in name.parents[:-1]:
        with suppress(OSError):  # it is not empty
            (folder / parent).rmdir()


def _files_in(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]


def _flush(path: Path) -> None:
    for file in [path / name for name in _files_in(path)] if path.is_dir() else [path]:
        # safetensors leaves 0600. The folder is new, so its mode is what the umask allows.
        with suppress(OSError):  # FAT has no modes
            file.chmod(file.parent.stat().st_mode & 0o666)
        with writing(file), file.open("rb+") as opened:
            os.fsync(opened.fileno())
