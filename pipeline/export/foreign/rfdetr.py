"""What the `rfdetr` package notes in its ONNX files. Its earlier releases note nothing."""

import json
from typing import NamedTuple

from pipeline.errors import PipelineError
from pipeline.export.foreign.file import ForeignFile
from pipeline.export.foreign.options import ForeignOptions

_KEY = "rfdetr_inference"


class Notes(NamedTuple):
    normalisation: ForeignOptions  # the mean and the deviation
    names: dict[int, str]  # by class id. The model scores more classes than it was trained on, and those have none


def read_notes(file: ForeignFile) -> Notes | None:
    """The package's notes, if the file has them."""
    if _KEY not in file.metadata:
        return None
    try:
        noted = json.loads(file.metadata[_KEY])
        normalisation = ForeignOptions(mean=noted["means"], std=noted["stds"])
        names = {int(class_id): name for class_id, name in noted["class_id_to_name"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, PipelineError) as error:
        raise PipelineError(f"cannot read {_KEY} in the metadata of {file.path}. Export it again.") from error
    return Notes(normalisation, names)
