"""Where a cluster's inputs are: on a disk that its machines share, or in an object store."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from pipeline.errors import PipelineError, require
from pipeline.images.decode import MAX_BYTES
from pipeline.results import Failure
from pipeline.sources import IMAGE_SUFFIXES
from pipeline.video import is_live, is_video, public_name


class File(NamedTuple):
    source: str  # what the records call it
    path: str  # absolute, or within the store
    store: Any = None  # a pyarrow file system


Input = File | Failure


def expand(sources: Iterable[str | os.PathLike[str] | Failure]) -> list[Input]:
    inputs: list[Input] = []
    here = Path.cwd()
    for entry in sources:
        if isinstance(entry, Failure):
            inputs.append(entry)
        elif is_live(source := os.fspath(entry)):
            raise PipelineError(f"{public_name(source)} is a stream or webcam, which runs on one device, without Ray.")
        elif "://" in source and not os.path.lexists(source):
            inputs += _listed(source)
        else:
            inputs.append(File(source, str(here / source)))
    if inputs and all(isinstance(entry, Failure) for entry in inputs):
        raise PipelineError(f"{inputs[0].source}: {inputs[0].error}")  # type: ignore[union-attr]
    return inputs


def fetch(entry: Input) -> str | bytes | Failure:
    """An image in the form that `Detector.stream` takes."""
    if isinstance(entry, Failure) or entry.store is None:
        return entry if isinstance(entry, Failure) else entry.path
    try:
        with entry.store.open_input_file(entry.path) as file:
            if file.size() > MAX_BYTES:
                return Failure(entry.source, f"it is over the limit of {MAX_BYTES:,} bytes. Cut it into tiles")
            return file.read()
    except OSError as error:
        return unreadable(entry, error)


def unreadable(entry: File, error: OSError) -> Failure:
    return Failure(entry.source, f"cannot read it ({error}). Check the workers' access to the store")


def _listed(uri: str) -> list[Input]:
    """An object, or the images and videos below a prefix, in the order that a local folder would have."""
    stores = require("pyarrow.fs", "ray")
    if re.match(r"\w+://[^/:]*:(?!\d+/)[^@]*@", uri):
        raise PipelineError("a source's URI holds a password. Pass it as the store's own tools do, in the environment.")
    name, mark, settings = uri.partition("?")  # settings may hold secrets, so no record or message repeats them
    name = name.rstrip("/")
    try:
        store, root = stores.FileSystem.from_uri(quote(name, safe="/:@") + mark + settings)
        kind = store.get_file_info(root).type
        if kind == stores.FileType.File:
            return [File(name, root, store)]
        found = store.get_file_info(stores.FileSelector(root, allow_not_found=True, recursive=True))
    except (OSError, ValueError, NotImplementedError) as error:
        cause = str(error).replace(mark + settings, "")
        raise PipelineError(f"cannot list {name} ({cause}). Check the address and your credentials.") from error
    tails = sorted((info.path[len(root) :] for info in found if info.is_file), key=lambda tail: tail.split("/"))
    files: list[Input] = [
        File(name + tail, root + tail, store)
        for tail in tails
        if "/." not in tail and (tail.lower().endswith(IMAGE_SUFFIXES) or is_video(tail))
    ]
    return files or [Failure(name, "no image or video has this name or lies below it. Name an object or a folder")]
