"""Writes that either succeed whole or leave the destination as it was."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from amp_fx.support.errors import ArgumentError


def as_path(path: object) -> Path:
    """`path`, checked to be one."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path must be a string or a Path; got {path!r}.")
    return Path(path).expanduser()


@contextlib.contextmanager
def staged(path: Path, *, folder: bool = False) -> Iterator[Path]:
    """Yield a scratch path of the same name. On success it takes its place, with any files beside it."""
    path = path.resolve()  # write through a link, not over it
    if path.exists() and path.is_dir() != folder:
        raise ArgumentError(f"Cannot write {path}: it is a {'file' if folder else 'folder'}.")
    try:
        with _folder_in(path.parent) as scratch:
            yield Path(scratch, path.name)
            # The main file goes last, so that it never refers to data that has not arrived.
            for made in sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name):
                _replace(made, path.parent / made.name)
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def _folder_in(parent: Path) -> Iterator[Path]:
    """A scratch folder. On Windows, files moved out of one of `tempfile`'s would stay private."""
    (folder := parent / f".amp_fx-{uuid.uuid4().hex}").mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_text(path: object, text: str) -> None:
    """Write a UTF-8 file."""
    with staged(as_path(path)) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def _replace(made: Path, destination: Path) -> None:
    if made.is_dir() and destination.is_dir():  # the folder's other files are the user's
        for file in made.iterdir():
            _replace(file, destination / file.name)
        return
    if destination.is_file():
        shutil.copymode(destination, made)
    os.replace(made, destination)
