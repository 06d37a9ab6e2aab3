"""Folders with an output for each input: names that mirror the inputs' and never collide or replace a user's file."""

# ruff: noqa: PTH100, PTH112, PTH116, PTH118, PTH120, PTH122
# Paths stay strings: with pathlib, 100,000 of them would take seconds.

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.ownership import Entry, ManifestWriter, written
from pipeline.video import is_live, is_video, public_name

_LONGEST = 240  # bytes in a name, with room for a number under the usual limit of 255


def relative_names(sources: Sequence[str], inputs: Iterable[str]) -> dict[str, str]:
    """Each input's path below the folder that all have in common, by the source that its results carry."""
    here = str(Path.cwd())
    streams, files = {}, {}
    for source in inputs:
        if is_live(source):
            streams[public_name(source)] = re.sub(r"[^\w-]+", "_", public_name(source)).strip("_")
        else:
            files[source] = os.path.normpath(os.path.join(here, source)).lstrip(os.sep)
    folders = {os.path.abspath(source).lstrip(os.sep) for source in sources if os.path.isdir(source)}
    root = os.path.commonpath([*folders, *{os.path.dirname(path) for path in files.values()}] or [""])
    return {source: path[len(root) :].lstrip(os.sep) for source, path in files.items()} | streams


def drawing_names(relative: dict[str, str]) -> dict[str, str]:
    """JPEG, PNG and MP4 files keep their names; others gain a suffix."""

    def name(source: str, path: str) -> str:
        suffixes = (".mp4",) if is_video(source) else (".jpg", ".jpeg", ".png")
        return path if os.path.splitext(path)[1].lower() in suffixes else path + suffixes[0]

    return _distinct(relative, name)


def label_names(relative: dict[str, str], reserved: Iterable[str]) -> dict[str, str]:
    """a.txt for a.jpg, but a.jpg.txt if there is also an a.png. A video's name is that of a folder."""
    stems = Counter(os.path.splitext(path)[0].casefold() for source, path in relative.items() if not is_video(source))

    def name(source: str, path: str) -> str:
        stem = os.path.splitext(path)[0]
        return path if is_video(source) else (stem if stems[stem.casefold()] == 1 else path) + ".txt"

    return _distinct(relative, name, reserved)


def image_ids(relative: dict[str, str]) -> dict[str, int | str]:
    """A file's name without its suffix, as a number where it is one, as in COCO. Where two share that, their paths."""
    stems = (os.path.splitext(path.rpartition(os.sep)[2])[0] for path in relative.values())
    ids = [int(stem) if stem.isdecimal() and len(stem) < 16 else stem for stem in stems]
    uses = Counter([*ids, *(path for path, own in zip(relative.values(), ids, strict=True) if path != own)])
    return {source: own if uses[own] == 1 else path for (source, path), own in zip(relative.items(), ids, strict=True)}


def _distinct(
    relative: dict[str, str], naming: Callable[[str, str], str], reserved: Iterable[str] = ()
) -> dict[str, str]:
    """Also distinct on file systems that ignore case, and from the folders among them."""
    taken = {*reserved, *(os.path.dirname(path).casefold() for path in relative.values())}
    names = {}
    for source, path in relative.items():
        name = naming(source, path)
        folder, _, last = name.rpartition(os.sep)
        if len(encoded := os.fsencode(last)) > _LONGEST:
            name = os.path.join(folder, f"{last[:40]}-{hashlib.sha256(encoded).hexdigest()[:12]}{last[-5:]}")
        number, wanted = 1, name
        while name.casefold() in taken:
            number += 1
            name = f"-{number}".join(os.path.splitext(wanted))
        taken.add(name.casefold())
        names[source] = name
    return names


def claim(folder: Path, names: Iterable[str], inputs: Iterable[str], flag: str) -> None:
    """Record that we will write these files. Refuses to replace an input, or anything that is not our own output."""
    if folder.exists() and not folder.is_dir():
        raise PipelineError(f"{flag} needs a folder here, and {folder} is a file. Name another.")
    ours, wanted = written(folder), set(names)
    paths = ((name, os.path.join(folder, name)) for name in sorted(wanted)) if folder.exists() else ()
    there = {name: path for name, path in paths if os.path.lexists(path)}
    read = set(map(_identity, inputs)) - {None} if there else set()
    for name, path in there.items():
        if _identity(path) in read:
            raise PipelineError(f"{flag} {folder} would overwrite the input {path}. Name another folder.")
        if name not in ours:
            raise PipelineError(f"{flag} {folder} would overwrite {path}, which is not ours. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with ManifestWriter(folder) as manifest:
        manifest.add(map(Entry, sorted(wanted)))


def _identity(path: str) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None
