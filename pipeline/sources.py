"""From what a user names to the inputs of a job, in an order that is the same on every run and machine.

Folders and globs share one search, which matches names with `fnmatch`. The `glob` module cannot take its place: it
skips a folder that it cannot list without a word, goes round loops of symbolic links, and does not say what it hid.
"""

# ruff: noqa: PTH111, PTH112, PTH113, PTH116, PTH118, PTH123
# Paths stay strings: pathlib would take longer than the file system does.

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from pipeline import ownership
from pipeline.errors import PipelineError
from pipeline.results import Failure
from pipeline.video import holds_url, is_live, is_video

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".dib", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k"),
)

_LABEL_SUFFIXES = (".txt", ".json", ".jsonl", ".xml", ".csv", ".yaml", ".npy")  # too many to look into
_IMAGE_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(avi[fs]|hei[cx])", re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")
_ANY_DEPTH = "**"
_EVERYTHING = (_ANY_DEPTH, "*")

# What is passed over
_HIDDEN = "hidden file"
_OTHER = "other file"
_DRAWING = "earlier drawing"  # or crop, or image of a dataset
_REPEATED = "repeated folder"


@dataclass
class Listing:
    inputs: list[str | Failure] = field(default_factory=list)  # a Failure stands for what could not be listed
    passed_over: Counter[str] = field(default_factory=Counter)  # by kind, such as "hidden file"


def find(sources: Sequence[str | os.PathLike[str]], *, videos: bool = True, drawings: bool = False) -> Listing:
    """Expand files, folders (recursively) and globs, in the order given and by name within each.

    A file that is named is always an input, even if it is missing: reading it says what is wrong.

    Args:
        sources: paths, globs and URLs.
        videos: also take the videos in folders and globs. Animations count as images here.
        drawings: also take the drawings of earlier jobs. Without it they are taken only if there is nothing else.
    """
    listing = Listing()
    for named in sources:
        source = os.fspath(named)
        search = _Search(listing.passed_over, videos, drawings)
        if os.path.isdir(source):
            listing.inputs += search.run(_Glob(source, _EVERYTHING))
        elif os.path.lexists(source):
            listing.inputs.append(as_file(source))
        elif is_url(source) or not _WILDCARD.search(source):
            listing.inputs.append(source)
        else:
            matches = list(search.run(_Glob("", Path(os.path.expanduser(source)).parts)))
            listing.inputs += matches or [Failure(source, "no image or video has this name or matches it. Check it")]
    if listing.passed_over[_DRAWING] and all(isinstance(entry, Failure) for entry in listing.inputs):
        return find(sources, videos=videos, drawings=True)
    return listing


def images(folder: Path) -> list[str]:
    """List the images in and below a folder, for jobs that cannot do without any of them.

    Raises:
        PipelineError: a folder cannot be listed.
    """
    found = []
    for entry in find([folder], videos=False).inputs:
        if isinstance(entry, Failure):
            raise PipelineError(f"{entry.source}: {entry.error}")
        found.append(entry)
    return found


def is_url(source: str) -> bool:
    """Whether a source is a stream, a webcam or in an object store, rather than a path."""
    return "://" in source or is_live(source) or holds_url(source)


class _Glob(NamedTuple):
    folder: str  # "" for the working folder, so that the paths found do not start with "./"
    parts: tuple[str, ...]  # a pattern for each level below it


class _Search:
    """Expands one source. Each folder is entered once, which ends loops of symbolic links."""

    def __init__(self, passed_over: Counter[str], videos: bool, drawings: bool) -> None:
        self._passed_over = passed_over
        self._takes_videos = videos
        self._takes_drawings = drawings
        self._drawings: dict[str, ownership.Entry] = {}  # by path: those that the manifests met so far list
        self._top: Path | None = None  # where the search through all sub-folders began
        self._entered: set[tuple[int, int, int]] = set()

    def run(self, glob: _Glob) -> Iterator[str | Failure]:
        """Yield the matching files, depth first. A folder that matches is taken whole."""
        stack = [self._visit(glob)]  # folders can nest deeper than Python's calls
        while stack:
            for found in stack[-1]:
                if isinstance(found, _Glob):
                    stack.append(self._visit(found))
                    break
                yield found
            else:
                stack.pop()

    def _visit(self, glob: _Glob) -> Iterator[str | Failure | _Glob]:
        """Yield the inputs in one folder, and what is left to search for in its sub-folders."""
        glob = _past_plain_names(glob)
        folder, parts = glob
        any_depth = parts[0] == _ANY_DEPTH
        if any_depth:
            pattern, *rest = parts[1:] or ("*",)
            self._top = self._top or Path(folder).resolve()
        else:
            pattern, *rest = parts
        try:
            entries = self._list_once(glob)
        except OSError as error:
            yield Failure(folder or os.curdir, f"cannot list the folder ({error.strerror}). Check its permissions")
            return

        fits = re.compile(fnmatch.translate(pattern)).match
        wants_hidden = pattern.startswith(".")
        for entry in entries:
            name = entry.name
            path = entry.path if folder else name
            matches = name == pattern or fits(name)
            if name.startswith(".") and not (matches and wants_hidden):
                if matches and name != ownership.MANIFEST:
                    self._passed_over[_HIDDEN] += 1
            elif not _is_folder(entry):
                file = path if folder else as_file(name)
                if matches and not rest and self._takes(file):
                    yield file
            elif any_depth and entry.is_symlink() and self._leads_inside(path):
                self._passed_over[_REPEATED] += 1
            elif matches and not rest:
                yield _Glob(path, _EVERYTHING)
            else:
                if matches:
                    yield _Glob(path, tuple(rest))
                if any_depth:
                    yield _Glob(path, parts)

    def _list_once(self, glob: _Glob) -> list[os.DirEntry[str]]:
        """A folder's entries by name, or none if it has been searched for the same patterns before."""
        folder = glob.folder or os.curdir
        status = os.stat(folder)
        visit = (status.st_dev, status.st_ino, len(glob.parts))
        if visit in self._entered:
            self._passed_over[_REPEATED] += 1
            return []
        self._entered.add(visit)
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=attrgetter("name"))
        if not self._takes_drawings and ownership.MANIFEST in map(attrgetter("name"), entries):
            for name, listed in ownership.read_manifest(folder).items():
                self._drawings[os.path.join(glob.folder, name)] = listed
        return entries

    def _takes(self, path: str) -> bool:
        """Whether a file is an input. One that is not is counted."""
        is_media = (
            path.lower().endswith(IMAGE_SUFFIXES) or (self._takes_videos and is_video(path)) or starts_as_image(path)
        )
        if not is_media:
            self._passed_over[_OTHER] += 1
            return False
        if path in self._drawings and self._drawings[path].may_match(path):
            self._passed_over[_DRAWING] += 1
            return False
        return True

    def _leads_inside(self, link: str) -> bool:
        """Whether the search comes to the link's folder anyway, under its own name."""
        target = Path(link).resolve()
        if self._top is None or not target.is_relative_to(self._top):
            return False
        return not any(part.startswith(".") for part in target.relative_to(self._top).parts)


def _past_plain_names(glob: _Glob) -> _Glob:
    """Go down through the leading parts that name a folder. Such a name is no pattern, even if it has brackets."""
    while len(glob.parts) > 1 and glob.parts[0] != _ANY_DEPTH:
        folder = os.path.join(glob.folder, glob.parts[0])
        if not os.path.isdir(folder):
            break
        glob = _Glob(folder, glob.parts[1:])
    return glob


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself, or to where we may not look
        return False


def is_plain_image_name(path: str) -> bool:
    """Whether a name says by itself that it is one image, and no folder or glob."""
    has_wildcard = "*" in path or "?" in path or "[" in path  # quicker than a regular expression
    return not has_wildcard and path.lower().endswith(IMAGE_SUFFIXES)


def as_file(path: str) -> str:
    """The source for a file's path."""
    return os.path.join(os.curdir, path) if path.isdecimal() else path  # a bare number would be a webcam


def starts_as_image(path: str) -> bool:
    """For files whose name does not say so, such as downloads without a suffix."""
    if path.lower().endswith(_LABEL_SUFFIXES) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            return bool(_IMAGE_SIGNATURE.match(file.read(12)))
    except OSError:
        return False
