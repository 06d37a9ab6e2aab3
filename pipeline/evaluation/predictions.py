"""What a model found in a dataset's images, and the COCO results file that holds it."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.evaluation.dataset import Sample
from pipeline.files import atomic
from pipeline.outputs.records import coco_entries
from pipeline.ownership import record_written
from pipeline.results import Detections


@dataclass(slots=True)
class Prediction:
    """One image's detections, in the coordinates of its labels."""

    sample: Sample
    found: Detections
    category_of: Mapping[int, int]  # the dataset's category for each class of the model that has one

    def entries(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each detection that has a category: its row in `found`, and its entry in a COCO results file."""
        for row, entry in enumerate(coco_entries(self.found, self.sample.id)):
            class_id = entry["category_id"]
            if class_id in self.category_of:
                entry["category_id"] = self.category_of[class_id]
                yield row, entry


def write_results(path: Path, predictions: Iterable[Prediction]) -> None:
    """Write a COCO results file, image by image. An earlier file stays until this one is whole."""
    with atomic(path) as draft, draft.open("w", encoding="ascii") as file:
        file.write("[")
        separator = ""
        for prediction in predictions:
            entries = [entry for _, entry in prediction.entries()]
            if entries:
                file.write(separator + json.dumps(entries)[1:-1])
                separator = ", "
        file.write("]")
        file.flush()
        os.fsync(file.fileno())
    record_written(path)
