"""The `device` option."""

import re
from typing import Literal

from pipeline.errors import PipelineError

Device = Literal["auto", "cpu"] | int


def parse_device(device: object) -> Device:
    """Read "auto", "cpu" or a GPU's number. A GPU may also be named as in torch: "cuda", "cuda:1", a `torch.device`."""
    text = str(device).strip().lower()
    if text == "auto":
        return "auto"
    if text == "cpu":
        return "cpu"
    if text == "cuda":
        return 0
    gpu = re.fullmatch(r"(?:cuda:)?([0-9]+)", text)
    if gpu is None:
        raise PipelineError(f"the device must be auto, cpu or a GPU, such as 0 or cuda:0, not {device!r}")
    return int(gpu[1])
