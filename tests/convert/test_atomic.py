import errno
import os
import shutil
from pathlib import Path

import pytest

from bitlean.files.atomic import replacing
from bitlean.files.new_folder import check_replaceable, new_model_folder

OLD = {"config.json": "old", "model.safetensors": "old", "adapter/adapter_config.json": "old"}
NEW = {"config.json": "new", "encoder.safetensors": "new", "1_Pooling/config.json": "new"}
MINE = {"notes.md": "mine"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    """What a loader sees."""
    found = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    return {name: path.read_text() for name, path in found.items() if name[0] != "."}


def is_tidy(folder):
    return not any(
        path.is_symlink() or path.name[0] == "." or (path.is_dir() and not any(path.iterdir()))
        for path in folder.rglob("*")
    )


def moments_of(write, folder):
    """Copies of the folder before each change to it: what a kill at that moment would leave."""
    copies, is_copying = [], False

    def watched(function):
        def call(*args, **options):
            nonlocal is_copying
            if not is_copying and folder.exists():
                is_copying = True
                copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}", symlinks=True))
                is_copying = False
            return function(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "symlink", "link", "unlink", "mkdir", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        write(folder)
    return [*map(Path, copies), folder]


def write_model(folder, files=NEW):
    with new_model_folder(folder) as written:
        fill(written, files)


def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new(tmp_path):
    fill(folder := tmp_path / "model", OLD | MINE)
    moments = moments_of(write_model, folder)
    states = [read(moment) for moment in moments]
    switch = states.index(NEW | MINE)
    assert states == [OLD | MINE] * switch + [NEW | MINE] * (len(states) - switch)
    assert 10 < switch < len(states) - 5
    assert is_tidy(folder)
    for moment, state in zip(moments, states, strict=True):
        with pytest.raises(KeyError), new_model_folder(moment):
            raise KeyError
        assert read(moment) == state  # the next writer clears up, and harms neither
        assert not any(path.is_symlink() for path in moment.glob("*"))


def test_what_a_kill_leaves_does_not_block_the_next_try(tmp_path):
    for moment in moments_of(write_model, tmp_path / "model"):
        if read(moment) != NEW:
            check_replaceable(moment, overwrite=False)
            write_model(moment)
        assert read(moment) == NEW


def test_a_killed_write_of_a_file_is_cleared_by_the_next(tmp_path):
    def write(folder):
        with replacing(folder / "file") as written:
            written.write_text("new")

    fill(folder := tmp_path / "folder", {"file": "old"})
    for moment in moments_of(write, folder):
        assert read(moment) in ({"file": "old"}, {"file": "new"})
        write(moment)
        assert list(moment.rglob("file")) == [moment / "file"]


def test_a_live_writer_is_left_alone(tmp_path):
    with new_model_folder(tmp_path) as written:
        fill(written, NEW)
        write_model(tmp_path, OLD)
    assert read(tmp_path) == NEW
    assert is_tidy(tmp_path)


def test_a_file_system_without_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    fill(tmp_path, OLD | MINE)
    write_model(tmp_path)
    assert read(tmp_path) == NEW | MINE
    assert is_tidy(tmp_path)


def test_the_current_folder_and_files_that_are_links(tmp_path, monkeypatch):
    fill(tmp_path, {"blob": "old", "model/notes.md": "mine"})
    (tmp_path / "model/config.json").symlink_to("../blob")
    monkeypatch.chdir(tmp_path / "model")
    write_model(Path())
    assert read(Path()) == NEW | MINE
    assert (tmp_path / "blob").read_text() == "old"
