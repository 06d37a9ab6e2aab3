"""From what a user names to the inputs of a job, in an order that is the same on every run and machine."""

# ruff: noqa: PTH112, PTH113, PTH116, PTH118, PTH123
# Paths stay strings: pathlib would take longer than the file system does.

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.media.video import is_live, is_video
from pipeline.results import Failure

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".dib", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k"),
)
DRAWINGS_MARK = ".pipeline-drawings"  # a file in each folder that `detect --draw` fills

_WILDCARD = re.compile(r"[*?[]")
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(avif|heic|heix)", re.DOTALL)
_NEVER_IMAGES = (".txt", ".json", ".jsonl", ".xml", ".csv", ".yaml", ".npy")  # labels: too many to look into


@dataclass
class Listing:
    inputs: list[str | Failure] = field(default_factory=list)  # a Failure stands for what could not be listed
    passed_over: Counter[str] = field(default_factory=Counter)  # by kind, such as "hidden file"


def find(sources: Iterable[str | os.PathLike[str]], *, videos: bool = True) -> Listing:
    """Expand files, folders (recursively) and globs, in the order given and by name within each.

    A file that is named is always an input, even if it is missing: reading it says what is wrong.
    """
    listing = Listing()
    for source in map(os.fspath, sources):
        finder = _Finder(listing.passed_over, videos)
        if os.path.isdir(source):
            listing.inputs += finder.folder(source)
        elif os.path.lexists(source) or is_url(source) or not _WILDCARD.search(source):
            listing.inputs.append(source)
        else:
            parts = Path(source).expanduser().parts
            matches = list(finder.glob("", parts))
            listing.inputs += matches or [Failure(source, "no image or video has this name or matches it. Check it")]
    return listing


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

    def __init__(self, passed_over: Counter[str], videos: bool) -> None:
        self._passed_over, self._videos = passed_over, videos
        self._entered: set[tuple[int, int, int]] = set()

    def folder(self, path: str) -> Iterator[str | Failure]:
        return self.glob(path, ("**", "*"))

    def glob(self, root: str, parts: tuple[str, ...]) -> Iterator[str | Failure]:
        """What matches `parts` below `root`. A folder that matches is taken whole."""
        # Depth first, on a stack of our own, since folders can nest deeper than Python's calls.
        stack = [self._matches(root, parts, named=True)]
        while stack:
            for found in stack[-1]:
                if isinstance(found, tuple):
                    stack.append(self._matches(*found))
                    break
                yield found
            else:
                stack.pop()

    def _matches(
        self, folder: str, parts: tuple[str, ...], named: bool = False
    ) -> Iterator[str | Failure | tuple[str, tuple[str, ...]]]:
        """The inputs in one folder, and the sub-folders to go on in with what remains of the pattern."""
        while len(parts) > 1 and parts[0] != "**":  # a literal name, brackets or not, comes before a pattern
            literal = os.path.join(folder, parts[0])
            if not os.path.isdir(literal):
                break
            folder, parts = literal, parts[1:]
        deep = parts[0] == "**"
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
        if not named and any(entry.name == DRAWINGS_MARK for entry in entries):
            self._passed_over["folder of drawings"] += 1
            return

        fits = re.compile(fnmatch.translate(pattern)).match
        for entry in entries:
            name, path = entry.name, entry.path if folder else entry.name
            matched = name == pattern or fits(name)
            if name.startswith(".") and not (matched and pattern.startswith(".")):
                self._passed_over["hidden file"] += bool(matched) and name != DRAWINGS_MARK
            elif os.path.isdir(path) if entry.is_symlink() else entry.is_dir():
                if matched and not rest:
                    yield path, ("**", "*")
                    continue
                if matched:
                    yield path, tuple(rest)
                if deep:
                    yield path, parts
            elif matched and not rest:
                if name.lower().endswith(IMAGE_SUFFIXES) or (self._videos and is_video(path)) or _is_image(path):
                    yield path
                else:
                    self._passed_over["other file"] += 1


def _is_image(path: str) -> bool:
    """For files whose name does not say so, such as downloads without an extension."""
    if path.lower().endswith(_NEVER_IMAGES) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            return bool(_SIGNATURE.match(file.read(12)))
    except OSError:
        return False
