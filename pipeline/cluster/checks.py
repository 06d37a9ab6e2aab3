"""What is refused before Ray starts, which takes seconds."""

import socket
from collections.abc import Sequence
from pathlib import Path

from pipeline.backends import choose_gpu
from pipeline.errors import PipelineError, option, require
from pipeline.gpu.device import gpu_count

Devices = str | Sequence[int]

_CONNECT_SECONDS = 10


def choose_gpus(model: Path, devices: Devices, address: str | None) -> list[int]:
    """The GPUs for a private Ray: none for an ONNX file, or where a running Ray is joined.

    Raises:
        PipelineError: the model, the devices and the address do not go together.
    """
    joining = address is not None or require("ray", "ray").is_initialized()
    if isinstance(devices, str):
        if devices not in ("all", "auto", "cpu"):
            raise PipelineError(f"the devices must be all, auto, cpu or a list of GPU numbers, not {devices!r}")
        on_gpu = choose_gpu(model, "cpu" if devices == "cpu" else "auto") is not None
        return _present_gpus() if on_gpu and not joining else []

    if joining:
        raise PipelineError(f"a Ray cluster assigns its GPUs itself. Leave out {option('device')}.")
    numbers = list(devices)
    for number in numbers:
        choose_gpu(model, number)
    present = _present_gpus()
    if not numbers or len(set(numbers).intersection(present)) < len(numbers):
        raise PipelineError(f"{option('device')} must name different GPUs out of {present}, not {numbers}")
    return numbers


def check_address(address: str) -> None:
    """Refuse an address at which no cluster answers. Ray itself would keep trying it for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 65536):
        raise PipelineError(
            "a Ray cluster's address is auto, or the head node's HOST:PORT (usually port 6379). Ray Data does not work "
            "through ray:// or the dashboard: run this on a machine of the cluster, for example with `ray job submit`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_SECONDS).close()
    except OSError as error:
        raise PipelineError(f"no Ray cluster answers at {address} ({error}). Check `ray status` there.") from error


def _present_gpus() -> list[int]:
    count = gpu_count()
    if count == 0:
        raise PipelineError(
            f"there is no NVIDIA GPU here. Give the address of a cluster ({option('ray')}), or use the ONNX file."
        )
    return list(range(count))
