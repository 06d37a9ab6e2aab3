"""MOTChallenge's text format: a line for each tracked box of one sequence."""

from pipeline.outputs.formats.base import FormatContext
from pipeline.outputs.formats.errors_beside import ErrorsBeside
from pipeline.outputs.records import coco_entries
from pipeline.results import Detections, Result


class Mot(ErrorsBeside):
    def __init__(self, context: FormatContext) -> None:
        super().__init__(context)
        self._images = 0  # so far; one that cannot be read has its number too

    def encode(self, result: Result) -> bytes:
        self._images += 1
        return super().encode(result)

    def encode_objects(self, found: Detections) -> bytes:
        frame = self._images if found.frame is None else found.frame + 1
        lines = []
        for entry in coco_entries(found, frame):
            box = ",".join(map(str, entry["bbox"]))
            lines.append(f"{frame},{entry['track_id']},{box},{entry['score']:.5f},-1,-1,-1\n")
        return "".join(lines).encode()
