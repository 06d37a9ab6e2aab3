"""The output formats. To add one, subclass `Format` in a module here, and list it below and in `job.options`."""

from pipeline.outputs.formats.base import Format, FormatContext
from pipeline.outputs.formats.coco import Coco
from pipeline.outputs.formats.coco_dataset import CocoDataset
from pipeline.outputs.formats.csv import Csv
from pipeline.outputs.formats.jsonl import JsonLines
from pipeline.outputs.formats.mot import Mot
from pipeline.outputs.formats.yolo import YoloLabels

FORMATS: dict[str, type[Format]] = {
    "jsonl": JsonLines,
    "csv": Csv,
    "coco": Coco,
    "coco-dataset": CocoDataset,
    "yolo": YoloLabels,
    "mot": Mot,
}

__all__ = ["FORMATS", "Format", "FormatContext"]
