"""Which files this program wrote, and so may replace."""

import os
from pathlib import Path

MANIFEST = ".pipeline-outputs"  # in each folder of outputs: the names of what we wrote there
FORMAT = b"format 1"


def written(folder: str | Path) -> set[str]:
    """What earlier jobs wrote below a folder, as relative paths."""
    try:
        version, *names = Path(folder, MANIFEST).read_bytes().split(b"\0")
    except OSError:
        return set()
    return set(map(os.fsdecode, names)) if version == FORMAT else set()
