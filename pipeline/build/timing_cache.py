"""TensorRT's timing cache: kernel timings that later builds reuse. Builds that run side by side share one file."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.files import cache_dir, lock, write_atomic
from pipeline.gpu import trt
from pipeline.ownership import check_replaceable, record_written

log = logging.getLogger("pipeline")


def default_path(gpu_name: str, portable: bool) -> Path:
    """The user's cache for this kind of GPU and this version of TensorRT. Portable builds have other kernels."""
    name = re.sub(r"[^\w.]+", "-", f"{gpu_name} {trt.api().__version__}")
    if portable:
        name += "-portable"
    return cache_dir() / "timing" / f"{name}.cache"


class TimingCache:
    """The timings in `path`, given to the builder's `config`. Keep this object until the build has ended.

    A cache that fits is only ever added to, whoever wrote it. Any other file is replaced only if we wrote it, or with
    `overwrite`.
    """

    def __init__(self, config: Any, path: Path, overwrite: bool = False) -> None:
        self._config = config
        self._path = path
        self._loaded = self._read()
        attached = self._attach(self._loaded)
        if not attached:
            self._attach(b"")
        if self._loaded and not (attached and self._was_understood()):
            log.info("%s is no timing cache for this TensorRT and GPU", path)
            if not overwrite:
                check_replaceable(path, overwrite=False)

    def save(self) -> None:
        """Write the timings of the finished build, with those that other builds have saved meanwhile."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with _locked(self._path.parent):
                stored = self._read()
                if stored and stored != self._loaded:
                    self._merge(stored)
                write_atomic(self._path, bytes(self._cache.serialize()))
                record_written(self._path)
        except OSError as error:  # a read-only home costs only time, and is no reason to lose the engine
            log.warning("warning: cannot save the timing cache %s (%s)", self._path, error.strerror)

    def _read(self) -> bytes:
        return self._path.read_bytes() if self._path.exists() else b""

    def _attach(self, stored: bytes) -> bool:
        """Make the builder use serialised timings. False if they are damaged, or from another GPU or version."""
        self._cache = self._config.create_timing_cache(stored)
        if self._cache and self._config.set_timing_cache(self._cache, ignore_mismatch=False):
            return True
        trt.complaint()  # or it would be given as the reason for a later failure
        return False

    def _was_understood(self) -> bool:
        """Whether the file gave the cache its content. Some versions take any other file for an empty cache."""
        content = bytes(self._cache.serialize())
        empty = self._config.create_timing_cache(b"")
        return content == self._loaded or len(content) > len(bytes(empty.serialize()))

    def _merge(self, stored: bytes) -> None:
        other = self._config.create_timing_cache(stored)
        if not (other and self._cache.combine(other, ignore_mismatch=False)):
            log.debug("Not merging the stored timings: %s", trt.complaint())


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other builds from saving. The lock is on the folder, because each save replaces the file."""
    if os.name == "nt":  # it cannot open a folder, and a lost save costs only time
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        lock(descriptor)
        yield
    finally:
        os.close(descriptor)
