"""A JPEG of each object, in a folder for its class: person/a_0.jpg is the best object in a.jpg."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline.outputs.folders import InputNames, class_folders, frame_name, label_names
from pipeline.outputs.owned import FileSets
from pipeline.outputs.pictures import Files, PictureFolder, as_jpeg
from pipeline.results import Detections

_CROP = re.compile(r"(.+)_\d+\.jpg", re.DOTALL)


class Crops(PictureFolder):
    def __init__(self, path: Path, class_names: Sequence[str], inputs: InputNames, overwrite: bool) -> None:
        self.folder = FileSets(path, inputs, overwrite)
        self._class_folders = class_folders(class_names)
        self._names = label_names(inputs.relative, reserved=())

    def check(self, sources: Sequence[str]) -> None:
        """Which crops an input gets is not known yet, so all that it could get count."""
        if not self.folder.path.exists():
            return
        by_name = {self._names[source]: source for source in sources}
        existing: dict[str, dict[str, None]] = defaultdict(dict)
        owners = {}
        for class_folder in self._class_folders:
            top = self.folder.path / class_folder
            for path in top.rglob("*.jpg"):
                crop = _CROP.fullmatch(str(path.relative_to(top)))
                source = crop and (by_name.get(crop[1] + ".txt") or by_name.get(os.path.dirname(crop[1])))  # noqa: PTH120
                if crop and source:
                    name = f"{class_folder}/{crop[0]}"
                    existing[source][name] = None
                    owners[name] = source
        for source in sources:
            self.folder.claim(source, existing.get(source, {}), is_of_kind=lambda entry: bool(_CROP.match(entry.name)))
        self.folder.keep_for_owners(owners)

    def needs_pixels(self, found: Detections) -> bool:
        return len(found) > 0

    def files(self, found: Detections, image: np.ndarray | None) -> Files:
        if not len(found):
            return {}
        name = self._names[str(found.source)]
        stem = name.removesuffix(".txt") if found.frame is None else frame_name(name, found.frame)
        numbers = range(len(found)) if found.track_id is None else found.track_id.tolist()
        files = {}
        for number, class_id, crop in zip(numbers, found.class_id.tolist(), found.crops(image), strict=True):
            files[f"{self._class_folders[class_id]}/{stem}_{number}.jpg"] = as_jpeg(crop)
        return files
