"""Writing files whole or not at all, and telling them apart."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.errors import PipelineError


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


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise PipelineError(f"{path} is a Git LFS pointer, not the model. Fetch that with: git lfs pull")


def cache_dir() -> Path:
    """Where things that only save time are kept. Deleting it is always safe."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "yolo-tensorrt-pipeline"
