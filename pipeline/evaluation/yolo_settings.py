"""The file that describes a YOLO dataset: its classes, its keypoints and where its splits are.

That is Ultralytics' data.yaml, Darknet's obj.data (CVAT's "YOLO 1.1"), or the classes.txt of Label Studio.
"""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.classes import as_names, numbered, read_names
from pipeline.errors import PipelineError
from pipeline.evaluation.yolo_labels import KeypointShape
from pipeline.text import read_text, read_yaml

log = logging.getLogger("pipeline")

_VALIDATION = ("val", "valid", "validation")
_USUAL_SPLITS = ("train", *_VALIDATION, "test")
_NEVER_SPLITS = ("path", "names", "backup")  # the other keys that hold a path
_MAX_CLASSES = 1_000_000


@dataclass(frozen=True)
class DatasetSettings:
    """What a dataset's description says. Paths are as it spells them."""

    path: Path
    categories: dict[int, str]
    named: bool
    keypoint_shape: KeypointShape | None
    sigmas: list[float] | None
    fields: dict[str, Any]  # everything in the file; a split may have any name

    def image_sources(self, split: str | None) -> list[Path]:
        """The folders and image lists of a split. Without one, of the validation split or else the only one."""
        split = self._choose_split(split)
        sources = []
        for entry in self._entries(split):
            candidates = self._candidates(entry)
            source = next((candidate for candidate in candidates if candidate.exists()), None)
            if source is None:
                raise PipelineError(f"{self.path}: {split} names {candidates[0]}, which does not exist. Correct that.")
            sources.append(source)
        return sources

    def _choose_split(self, wanted: str | None) -> str:
        if wanted is not None and self.fields.get(wanted):
            return wanted
        splits = [key for key in self.fields if self._is_split(key)]
        spellings: tuple[str, ...] = _VALIDATION
        if wanted is not None and wanted.casefold() not in _VALIDATION:
            spellings = (wanted.casefold(),)
        for spelling in spellings:
            for split in splits:
                if split.casefold() == spelling:
                    return split
        if wanted is None and len(splits) == 1:
            log.info("Using %r, the only split of %s", splits[0], self.path)
            return splits[0]
        raise PipelineError(
            f"{self.path} has no split {wanted or 'val'!r} (it has: {', '.join(splits) or 'none'}). "
            f"Add a line such as '{wanted or 'val'}: images'."
        )

    def _is_split(self, key: str) -> bool:
        """Whether a key has a split's usual name, or names a folder or an image list that exists."""
        if key.casefold() in _USUAL_SPLITS:
            return bool(self.fields[key])
        if key in _NEVER_SPLITS:
            return False
        for entry in self._entries(key):
            for candidate in self._candidates(entry):
                with suppress(OSError):  # a description or a script is too long for a file name
                    if candidate.is_dir() or (is_image_list(candidate) and candidate.exists()):
                        return True
        return False

    def _entries(self, split: str) -> list[Path]:
        value = self.fields[split]
        entries = value if isinstance(value, list) else [value]
        return [as_path(entry) for entry in entries]

    def _candidates(self, entry: Path) -> list[Path]:
        """What an entry of a split may mean, likeliest first."""
        home = self.path.parent
        root = as_path(self.fields.get("path", "."))
        # `path` often names a folder on the machine that trained.
        candidates = [home / root / entry, home / entry, home / without_data_prefix(entry)]
        if entry.parts[:1] == ("..",):  # Roboflow writes ../valid for ./valid
            inside = home.joinpath(*entry.parts[1:])
            if "roboflow" in self.fields:
                candidates.insert(0, inside)
            else:
                candidates.append(inside)
        return [*candidates, root / entry]


def is_settings_file(path: Path) -> bool:
    """Whether the name is that of a YOLO dataset's description."""
    return path.suffix.lower() in (".yaml", ".yml", ".data") or path.name.lower() == "classes.txt"


def read_settings(path: Path) -> DatasetSettings:
    """Read and check a dataset's description."""
    fields = _read_fields(path)
    try:
        categories = _categories(fields, path)
        shape = _keypoint_shape(fields)
        sigmas = _sigmas(fields, shape)
    except (TypeError, ValueError) as error:
        raise PipelineError(f"{path}: {error}. Correct the file.") from error
    return DatasetSettings(path, categories, "names" in fields, shape, sigmas, fields)


def as_path(text: object) -> Path:
    """A path as a dataset spells it, perhaps on Windows."""
    return Path(os.path.expanduser(str(text).strip().replace("\\", "/")))  # noqa: PTH111 (pathlib raises on ~nobody)


def without_data_prefix(entry: Path) -> Path:
    """CVAT puts data/ before the paths in an export, whose archive has no such folder."""
    if entry.parts[:1] == ("data",):
        return entry.relative_to("data")
    return entry


def is_image_list(source: Path) -> bool:
    """Whether a split's entry is a text file with an image on each line, and not a folder."""
    return source.suffix.lower() in (".txt", ".list") and not source.is_dir()


def _read_fields(path: Path) -> dict[str, Any]:
    """The file's content under the keys of a data.yaml, without those that have no value."""
    if path.suffix.lower() == ".txt":
        images = "images" if (path.parent / "images").is_dir() else "."
        return {"names": list(read_names(path)), "val": images}
    if path.suffix.lower() == ".data":
        return _read_darknet_fields(path)
    fields = read_yaml(path)
    if not isinstance(fields, dict):
        raise PipelineError(
            f"{path} is not a YOLO dataset. It needs lines such as 'val: images' and 'names: [cat, dog]'."
        )
    return {key: value for key, value in fields.items() if value not in ("", "~", "null")}


def _read_darknet_fields(path: Path) -> dict[str, Any]:
    """Lines of `key = value`, of which `names` is a file."""
    fields: dict[str, Any] = {}
    for line in read_text(path).splitlines():
        key, _, value = line.partition("#")[0].partition("=")
        if value.strip():
            fields[key.strip()] = value.strip()
    if "classes" in fields:
        fields["nc"] = fields.pop("classes")
    if "names" in fields:
        names_file = path.parent / as_path(fields["names"])
        if not names_file.is_file():
            names_file = path.with_name(names_file.name)
        fields["names"] = list(read_names(names_file))
    return fields


def _categories(fields: dict[str, Any], path: Path) -> dict[int, str]:
    """Names by id. A map may leave ids out, and `nc` alone gives numbered names."""
    names = fields.get("names")
    count = fields.get("nc")
    if count is not None and not (str(count).isdecimal() and 0 < int(count) <= _MAX_CLASSES):
        raise ValueError(f"nc must be the number of classes, not {count!r:.40}")
    if names is None and count is not None:
        names = list(numbered(int(count)))

    if isinstance(names, list):
        ids = list(range(len(names)))
    elif isinstance(names, dict) and all(key.isdecimal() for key in names):
        ids = [int(key) for key in names]
        names = list(names.values())
    else:
        raise ValueError("names must be a list such as [cat, dog], or a map such as {0: cat, 1: dog}")
    if count is not None and int(count) != len(names):
        raise ValueError(f"nc is {count}, but there are {len(names)} names")
    return dict(zip(ids, as_names(names, path), strict=True))


def _keypoint_shape(fields: dict[str, Any]) -> KeypointShape | None:
    sizes = [int(size) for size in fields.get("kpt_shape", [])]
    if not sizes:
        return None
    if not (len(sizes) == 2 and sizes[0] > 0 and sizes[1] in (2, 3)):
        raise ValueError(f"kpt_shape must be [points, 2] or [points, 3], not {sizes}")
    return KeypointShape(*sizes)


def _sigmas(fields: dict[str, Any], shape: KeypointShape | None) -> list[float] | None:
    sigmas = [float(sigma) for sigma in fields.get("kpt_oks_sigmas", [])]
    if not sigmas:
        return None
    if shape is None or len(sigmas) != shape.points or min(sigmas) <= 0:
        raise ValueError("kpt_oks_sigmas must be a positive number for each point of kpt_shape")
    return sigmas
