"""The folders of the model cache: each is filled once, whole or not at all, and goes when it has long been unused.

An entry is a folder named after its key. It counts only once its index is there, which is written last.
"""

import glob
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pipeline.errors import PipelineError
from pipeline.files import cache_dir, lock, write_atomic

log = logging.getLogger("pipeline")

MAX_BYTES = 10_000_000_000
_IN_USE_SECONDS = 24 * 3600  # an entry that was asked for this recently stays, since a job may open it again
_INDEX = "index.json"  # the model's name and each file's size. Its modification time is that of the entry's last use


def models_folder() -> Path:
    return cache_dir().absolute() / "models"


class CacheEntry:
    """The place for the model that `recipe` leads to, which is anything that JSON can hold."""

    def __init__(self, *recipe: object) -> None:
        key = hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:32]
        self.folder = models_folder() / key

    def find(self) -> Path | None:
        """The model, if all its files are there."""
        index_path = self.folder / _INDEX
        try:
            index = json.loads(index_path.read_bytes())
            if any((self.folder / name).stat().st_size != size for name, size in index["sizes"].items()):
                return None
        except (OSError, ValueError):
            return None
        with suppress(OSError):  # a cache may be read-only, as in a container
            os.utime(index_path)
        return self.folder / index["model"]

    def open_lock(self) -> BinaryIO:
        """The file to lock before changing the entry."""
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            return _open_lock(self.folder)
        except OSError as error:
            raise PipelineError(
                f"cannot write to the model cache {self.folder.parent} ({error.strerror}). "
                "Set XDG_CACHE_HOME to a folder that can be written."
            ) from error

    @contextmanager
    def filling(self, name: str) -> Iterator[Path]:
        """Yield the path to write the model to. It is kept only if the block ends well. Needs the lock."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        try:
            yield self.folder / name
            sizes = {file.name: file.stat().st_size for file in self.folder.glob(f"{glob.escape(name)}*")}
            write_atomic(self.folder / _INDEX, json.dumps({"model": name, "sizes": sizes}).encode())
        except BaseException:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise


def trim() -> int:
    """Remove what crashes have left, and the entries longest unused beyond `MAX_BYTES`. Returns the bytes that stay."""
    folders = [folder for folder in models_folder().iterdir() if folder.is_dir()]
    kept_bytes = 0
    for folder in sorted(folders, key=_last_use, reverse=True):
        with suppress(OSError), _open_lock(folder) as lock_file:
            if not lock(lock_file, wait=False):
                continue  # it is being filled
            size = sum(file.stat().st_size for file in folder.iterdir())
            is_whole = (folder / _INDEX).exists()
            is_in_use = time.time() - _last_use(folder) < _IN_USE_SECONDS
            if is_in_use or (is_whole and kept_bytes + size <= MAX_BYTES):
                kept_bytes += size
            else:
                log.info("Removing %s from the model cache", folder)
                shutil.rmtree(folder)
    return kept_bytes


def _open_lock(folder: Path) -> BinaryIO:
    """Lock files are empty and never removed: a process that waits for one must not end up with another."""
    return folder.with_suffix(".lock").open("a+b")


def _last_use(folder: Path) -> float:
    """For an entry that was never finished, when it was last written to."""
    for path in (folder / _INDEX, folder):
        with suppress(OSError):
            return path.stat().st_mtime
    return 0
