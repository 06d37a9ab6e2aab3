"""Writing files whole or not at all, and telling them apart."""

import hashlib
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pipeline.errors import PipelineError

_NEW_FILE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling, with the same suffix, that replaces `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex[:12]}.part{path.suffix}")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        if error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes | memoryview) -> None:
    """Write a file that survives a crash or a power cut either whole or as it was before."""
    with atomic(path) as draft, draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_whole(path: str, data: bytes) -> None:
    """Write one of very many files, which appears whole or not at all. It takes four system calls and no flush."""
    folder = os.path.dirname(path)  # noqa: PTH120
    draft = os.path.join(folder, f".{os.getpid()}-{threading.get_ident():x}.part")  # noqa: PTH118
    try:
        try:
            descriptor = os.open(draft, _NEW_FILE_FLAGS, 0o666)
        except FileNotFoundError:
            Path(folder).mkdir(parents=True, exist_ok=True)
            descriptor = os.open(draft, _NEW_FILE_FLAGS, 0o666)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)
        os.replace(draft, path)  # noqa: PTH105
    except BaseException as error:
        with suppress(OSError):
            Path(draft).unlink()
        if isinstance(error, OSError):
            error.filename = path
        raise


def is_regular(path: Path) -> bool:
    """Whether output to this path is, or will be, an ordinary file, unlike a pipe or /dev/stdout."""
    if str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return False
    return path.is_file() or not path.exists()


def identity(file: str | os.PathLike[str] | int) -> tuple[int, int] | None:
    """The device and inode of a path or descriptor, which all links to one file share. None if there is no file."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def lock(file: BinaryIO | int, *, shared: bool = False, wait: bool = True) -> bool:
    """Lock a file or descriptor until it is closed. Returns False if `wait` is off and somebody else holds the lock."""
    try:
        import fcntl

        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(file, kind if wait else kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        pass  # not every system or file system has locks
    return True


def sha256(path: str | Path) -> str:
    """The SHA-256 of a file's content, in hexadecimal."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while block := file.read(1 << 16):
            digest.update(block)
    return digest.hexdigest()


def refuse_lfs_pointer(path: Path) -> None:
    """Raise a `PipelineError` for the small text file that Git LFS leaves in place of a model."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise PipelineError(f"{path} is a Git LFS pointer, not the model. Fetch that with: git lfs pull")


def cache_dir() -> Path:
    """Where things that only save time are kept. Deleting it is always safe."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "yolo-tensorrt-pipeline"
