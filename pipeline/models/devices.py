"""The `device` option."""

import re
from pathlib import Path
from typing import Literal

from pipeline.errors import PipelineError
from pipeline.gpu.device import wake
from pipeline.models.files import ENGINE_SUFFIXES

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


def wake_gpu_for(model: Path | None, device: object) -> None:
    """Let CUDA start in the background, if it is plain from an engine's name which GPU will be needed."""
    chosen = parse_device(device)
    if model is not None and model.suffix.lower() in ENGINE_SUFFIXES and chosen != "cpu":
        wake(chosen if isinstance(chosen, int) else 0)
