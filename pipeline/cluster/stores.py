"""Where a cluster's inputs are: on a disk that its machines share, or in an object store."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from pipeline import video
from pipeline.errors import PipelineError, require
from pipeline.images.decode import MAX_BYTES
from pipeline.results import Failure
from pipeline.sources import IMAGE_SUFFIXES, find, is_plain_image_name

_PASSWORD = re.compile(r"\w+://[^/:]*:(?!\d+/)[^@]*@")  # a colon that starts no port, and then an "@"


class File(NamedTuple):
    source: str  # what the records call it
    path: str  # absolute, or within the store
    is_video: bool  # in a store, as far as its name tells
    store: Any = None  # a pyarrow file system


Input = File | Failure
Sources = Iterable[str | os.PathLike[str] | Failure] | os.PathLike[str]


def expand(sources: Sources) -> list[Input]:
    """Make paths absolute, and list what folders, globs and the URIs of stores hold.

    Raises:
        PipelineError: a source is a stream, a store cannot be listed, or there are only failures.
    """
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    inputs: list[Input] = []
    working_folder = Path.cwd()
    for entry in sources:
        if isinstance(entry, Failure):
            inputs.append(entry)
            continue
        source = os.fspath(entry)
        if video.is_live(source):
            name = video.public_name(source)
            raise PipelineError(f"{name} is a stream or webcam, which runs on one device, without Ray.")
        if "://" in source and not os.path.lexists(source):
            inputs += _list_store(source)
        else:
            inputs += _list_disk(source, working_folder)
    failures = [entry for entry in inputs if isinstance(entry, Failure)]
    if inputs and len(failures) == len(inputs):
        raise PipelineError(f"{failures[0].source}: {failures[0].error}")
    return inputs


def fetch(entry: Input) -> str | bytes | Failure:
    """An image in a form that `Detector.stream` takes: a local file's path, or an object's content."""
    if isinstance(entry, Failure):
        return entry
    if entry.store is None:
        return entry.path
    try:
        with entry.store.open_input_file(entry.path) as file:
            if file.size() > MAX_BYTES:
                return Failure(entry.source, f"it is over the limit of {MAX_BYTES:,} bytes. Cut it into tiles")
            return file.read()
    except OSError as error:
        return unreadable(entry, error)


def unreadable(entry: File, error: OSError) -> Failure:
    """The result for an object that a worker cannot read."""
    return Failure(entry.source, f"cannot read it ({error}). Check the workers' access to the store")


def _list_disk(source: str, working_folder: Path) -> Iterator[Input]:
    """A file, or those of a folder or a glob. A worker counts on one result for each image that it is given."""
    found: list[str | Failure] = [source] if is_plain_image_name(source) else find([source]).inputs
    if not found:
        yield Failure(source, "it holds no image or video. Name another folder")
    for entry in found:
        if isinstance(entry, Failure):
            yield entry
        else:
            yield File(entry, str(working_folder / entry), video.is_video(entry))


def _list_store(uri: str) -> list[Input]:
    """An object, or the images and videos below a prefix, in the order that a local folder would have."""
    fs = require("pyarrow.fs", "ray")
    if _PASSWORD.match(uri):
        raise PipelineError("a source's URI holds a password. Pass it as the store's own tools do, in the environment.")
    name, mark, query = uri.partition("?")
    settings = mark + query  # they may hold secrets, so no record or message repeats them
    name = name.rstrip("/")
    try:
        store, root = fs.FileSystem.from_uri(quote(name, safe="/:@") + settings)
        if store.get_file_info(root).type == fs.FileType.File:
            return [File(name, root, _named_as_video(root), store)]
        found = store.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))
    except (OSError, ValueError, NotImplementedError) as error:
        cause = str(error).replace(settings, "")
        raise PipelineError(f"cannot list {name} ({cause}). Check the address and your credentials.") from error

    below_root = [info.path.removeprefix(root) for info in found if info.is_file]
    files: list[Input] = []
    for path in sorted(below_root, key=lambda path: path.split("/")):
        hidden = "/." in path
        is_video = _named_as_video(path)
        if not hidden and (is_video or path.lower().endswith(IMAGE_SUFFIXES)):
            files.append(File(name + path, root + path, is_video, store))
    return files or [Failure(name, "no image or video has this name or lies below it. Name an object or a folder")]


def _named_as_video(path: str) -> bool:
    return path.lower().endswith(video.SUFFIXES)
