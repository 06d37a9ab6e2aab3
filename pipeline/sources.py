"""From what a user names to the inputs of a job, in an order that is the same on every run and machine."""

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

from pipeline import ownership
from pipeline.errors import PipelineError
from pipeline.results import Failure
from pipeline.video import is_live, is_video

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".dib", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k"),
)

_EVERYTHING, _DRAWING = ("**", "*"), "earlier drawing"
_WILDCARD = re.compile(r"[*?[]")
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(avif|heic|heix)", re.DOTALL)
_NEVER_IMAGES = (".txt", ".json", ".jsonl", ".xml", ".csv", ".yaml", ".npy")  # labels: too many to look into


@dataclass
class Listing:
    inputs: list[str | Failure] = field(default_factory=list)  # a Failure stands for what could not be listed
    passed_over: Counter[str] = field(default_factory=Counter)  # by kind, such as "hidden file"


def find(sources: Sequence[str | os.PathLike[str]], *, videos: bool = True, drawings: bool = False) -> Listing:
    """Expand files, folders (recursively) and globs, in the order given and by name within each.

    A file that is named is always an input, even if it is missing: reading it says what is wrong. What `detect --draw`
    wrote is left out of folders and globs, unless there is nothing else.
    """
    listing = Listing()
    for source in (os.fspath(source) for source in sources):
        finder = _Finder(listing.passed_over, videos, drawings)
        if os.path.isdir(source):
            listing.inputs += finder.glob(source, _EVERYTHING)
        elif os.path.lexists(source):
            listing.inputs.append(_as_file(source))
        elif is_url(source) or not _WILDCARD.search(source):
            listing.inputs.append(source)
        else:
            matches = list(finder.glob("", Path(os.path.expanduser(source)).parts))
            listing.inputs += matches or [Failure(source, "no image or video has this name or matches it. Check it")]
    if listing.passed_over[_DRAWING] and all(isinstance(entry, Failure) for entry in listing.inputs):
        return find(sources, videos=videos, drawings=True)
    return listing


def _as_file(path: str) -> str:
    return os.path.join(os.curdir, path) if path.isdecimal() else path  # a bare number would be a webcam


def images(folder: Path) -> list[str]:
    """The images in and below a folder, for jobs that cannot do without any of them."""
    found = []
    for entry in find([folder], videos=False).inputs:
        if isinstance(entry, Failure):
            raise PipelineError(f"{entry.source}: {entry.error}")
        found.append(entry)
    return found


def is_url(source: str) -> bool:
    return "://" in source or is_live(source)


class _Finder:
    """Expands one source. Each folder is entered once, which ends loops of symbolic links."""

    def __init__(self, passed_over: Counter[str], videos: bool, drawings: bool) -> None:
        self._passed_over, self._videos, self._drawings = passed_over, videos, drawings
        self._unwanted: set[str] = set()
        self._top: Path | None = None  # where the search through all sub-folders began
        self._entered: set[tuple[int, int, int]] = set()

    def glob(self, root: str, parts: tuple[str, ...]) -> Iterator[str | Failure]:
        """What matches `parts` below `root`. A folder that matches is taken whole."""
        # Depth first, on a stack of our own, since folders can nest deeper than Python's calls.
        stack = [self._matches(root, parts)]
        while stack:
            for found in stack[-1]:
                if isinstance(found, tuple):
                    stack.append(self._matches(*found))
                    break
                yield found
            else:
                stack.pop()

    def _matches(self, folder: str, parts: tuple[str, ...]) -> Iterator[str | Failure | tuple[str, tuple[str, ...]]]:
        """The inputs in one folder, and the sub-folders to go on in with what remains of the pattern."""
        while len(parts) > 1 and parts[0] != "**":  # a literal name, brackets or not, comes before a pattern
            literal = os.path.join(folder, parts[0])
            if not os.path.isdir(literal):
                break
            folder, parts = literal, parts[1:]
        deep = parts[0] == "**"
        if deep and self._top is None:
            self._top = Path(folder).resolve()
        pattern, *rest = (parts[1:] or ("*",)) if deep else parts
        try:
            status = os.stat(folder or ".")
            if (key := (status.st_dev, status.st_ino, len(parts))) in self._entered:
                self._passed_over["repeated folder"] += 1
                return
            self._entered.add(key)
            with os.scandir(folder or ".") as scan:
                entries = sorted(scan, key=attrgetter("name"))
        except OSError as error:
            yield Failure(folder or ".", f"cannot list the folder ({error.strerror}). Check its permissions")
            return
        if not self._drawings and any(entry.name == ownership.MANIFEST for entry in entries):
            self._unwanted.update(os.path.join(folder, name) for name in ownership.written(folder))

        fits = re.compile(fnmatch.translate(pattern)).match
        for entry in entries:
            name, path = entry.name, entry.path if folder else entry.name
            matched = name == pattern or fits(name)
            if name.startswith(".") and not (matched and pattern.startswith(".")):
                self._passed_over["hidden file"] += bool(matched) and name != ownership.MANIFEST
            elif os.path.isdir(path) if entry.is_symlink() else entry.is_dir():
                if deep and entry.is_symlink() and self._leads_inside(path):
                    self._passed_over["repeated folder"] += 1
                    continue
                if matched and not rest:
                    yield path, _EVERYTHING
                    continue
                if matched:
                    yield path, tuple(rest)
                if deep:
                    yield path, parts
            elif matched and not rest:
                path = _as_file(path)
                if not (name.lower().endswith(IMAGE_SUFFIXES) or (self._videos and is_video(path)) or _is_image(path)):
                    self._passed_over["other file"] += 1
                elif path in self._unwanted:
                    self._passed_over[_DRAWING] += 1
                else:
                    yield path

    def _leads_inside(self, link: str) -> bool:
        """Whether the search comes to the link's folder anyway, under its own name."""
        target = Path(link).resolve()
        if self._top is None or not target.is_relative_to(self._top):
            return False
        return not any(part.startswith(".") for part in target.relative_to(self._top).parts)


def _is_image(path: str) -> bool:
    """For files whose name does not say so, such as downloads without an extension."""
    if path.lower().endswith(_NEVER_IMAGES) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            return bool(_SIGNATURE.match(file.read(12)))
    except OSError:
        return False
