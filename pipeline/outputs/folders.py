"""Names for folders that have an output for each input. They mirror the inputs' names, and never collide."""

# ruff: noqa: PTH100, PTH112, PTH118, PTH120, PTH122
# Paths stay strings: with pathlib, 100,000 of them would take seconds.

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from pipeline.video import holds_url, is_live, is_video, public_name

_LONGEST_NAME = 240  # bytes, with room for a number under the usual limit of 255


class InputNames:
    """The inputs of a job.

    Args:
        sources: the files, folders, globs and URLs that the user named.
        paths: the files and URLs that those stand for.
    """

    def __init__(self, sources: Sequence[str], paths: Sequence[str]) -> None:
        self.sources = sources
        self.paths = paths

    @cached_property
    def relative(self) -> dict[str, str]:
        """Each input's path below the folder that all have in common, by the source that its results carry."""
        working_folder = str(Path.cwd())
        streams = {}
        files = {}
        for path in self.paths:
            if is_live(path) or holds_url(path):
                name = source_of(path)
                streams[name] = re.sub(r"[^\w-]+", "_", name).strip("_")
            else:
                files[path] = _from_top(os.path.normpath(os.path.join(working_folder, path)))
        folders = {_from_top(os.path.abspath(source)) for source in self.sources if os.path.isdir(source)}
        folders.update(os.path.dirname(path) for path in files.values())
        root = os.path.commonpath(list(folders)) if folders else ""
        return {source: path[len(root) :].lstrip(os.sep) for source, path in files.items()} | streams


def _from_top(absolute: str) -> str:
    """A path without its root. A Windows drive becomes a folder, so that paths on two drives have a common top."""
    drive, rest = os.path.splitdrive(absolute)
    return (drive.replace(":", "") + rest).lstrip(os.sep)


def path_from(folder: str | Path, path: str | Path) -> str:
    """The way from `folder` to `path`, which is absolute if they are on two Windows drives."""
    try:
        return os.path.relpath(path, folder)
    except ValueError:
        return os.path.abspath(path)


def source_of(path: str) -> str:
    """The source that an input's results carry."""
    return public_name(path) if holds_url(path) else path


def drawing_names(relative: dict[str, str]) -> dict[str, str]:
    """The name of each input's drawing. JPEG, PNG and MP4 files keep their names, and others gain a suffix."""
    wanted = {}
    for source, path in relative.items():
        suffixes = (".mp4",) if is_video(source) else (".jpg", ".jpeg", ".png")
        wanted[source] = path if path.lower().endswith(suffixes) else path + suffixes[0]
    return _distinct(wanted)


def label_names(relative: dict[str, str], reserved: Iterable[str]) -> dict[str, str]:
    """The name of each input's label: a.txt for a.jpg, but a.jpg.txt if there is also an a.png.

    A video keeps its name, for the folder of its frames' labels.
    """
    stems = {source: os.path.splitext(path)[0] for source, path in relative.items() if not is_video(source)}
    uses = Counter(stem.casefold() for stem in stems.values())
    wanted = {}
    for source, path in relative.items():
        if source not in stems:
            wanted[source] = path
        elif uses[stems[source].casefold()] == 1:
            wanted[source] = stems[source] + ".txt"
        else:
            wanted[source] = path + ".txt"
    return _distinct(wanted, reserved)


def frame_name(video: str, frame: int) -> str:
    """The name of a frame's files, without a suffix, in the folder that `label_names` gives its video."""
    return f"{video}/{frame:06d}"


def class_folders(class_names: Sequence[str]) -> list[str]:
    """A folder's name for each class, which is safe on any file system."""
    wanted = {}
    for class_id, name in enumerate(class_names):
        wanted[str(class_id)] = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$', "_", name) or "_"
    return list(_distinct(wanted).values())


def image_ids(relative: dict[str, str]) -> dict[str, int | str]:
    """Each input's id in COCO results: its file's name without the suffix, as a number where it is one.

    Inputs that would share an id get their paths instead.
    """
    ids: dict[str, int | str] = {}
    uses: Counter[int | str] = Counter()
    for source, path in relative.items():
        stem = os.path.splitext(path.rpartition(os.sep)[2])[0]
        ids[source] = int(stem) if stem.isdecimal() and len(stem) < 16 else stem
        uses[ids[source]] += 1
        if path != ids[source]:
            uses[path] += 1  # it may become an id, too
    return {source: own if uses[own] == 1 else relative[source] for source, own in ids.items()}


def _distinct(wanted: dict[str, str], reserved: Iterable[str] = ()) -> dict[str, str]:
    """Number the names that collide with each other or with their folders, also on file systems that ignore case."""
    taken = {*reserved, *(os.path.dirname(name).casefold() for name in wanted.values())}
    names = {}
    for source, name in wanted.items():
        name = _shortened(name)
        candidate = name
        number = 1
        while candidate.casefold() in taken:
            number += 1
            stem, suffix = os.path.splitext(name)
            candidate = f"{stem}-{number}{suffix}"
        taken.add(candidate.casefold())
        names[source] = candidate
    return names


def _shortened(name: str) -> str:
    """Replace the middle of a file's name with a hash of it, if it is too long for a file system."""
    folder, _, last = name.rpartition(os.sep)
    encoded = os.fsencode(last)
    if len(encoded) <= _LONGEST_NAME:
        return name
    return os.path.join(folder, f"{last[:40]}-{hashlib.sha256(encoded).hexdigest()[:12]}{last[-5:]}")
