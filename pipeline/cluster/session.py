"""Joining a Ray cluster, or starting a private one that talks to nothing but this machine."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from pipeline.errors import PipelineError, command, require
from pipeline.gpu.device import gpu_count
from pipeline.models.files import is_engine

Devices = str | Sequence[int]

_TOKEN = secrets.token_hex(32)  # one for the process: Ray reads it only once


def check(model: Path, devices: Devices, address: str | None) -> list[int]:
    """Refuse what cannot run. Returns the GPUs for a Ray of our own."""
    numbers = None if isinstance(devices, str) else list(devices)
    joining = address is not None or require("ray", "ray").is_initialized()
    if numbers is None and devices not in ("all", "auto", "cpu"):
        raise PipelineError(f"the devices must be all, auto, cpu or a list of GPU numbers, not {devices!r}")
    if numbers is not None and joining:
        raise PipelineError("a Ray cluster assigns its GPUs itself. Leave out --device.")
    if numbers is not None and not is_engine(model):
        raise PipelineError(f"an ONNX file runs on the CPU. For GPUs, run: {command('build', model)}")
    if devices == "cpu" and is_engine(model):
        raise PipelineError(f"{model} is an engine, which needs a GPU. On the CPU, use its ONNX file.")
    if address not in (None, "auto"):
        _check_address(str(address))
    if joining or not is_engine(model):
        return []
    present = list(range(gpu_count()))
    if not present:
        raise PipelineError("there is no NVIDIA GPU here. Name a cluster with --ray ADDRESS, or use the ONNX file.")
    if numbers is not None and not 0 < len(numbers) == len(set(numbers).intersection(present)):
        raise PipelineError(f"--device must name different GPUs out of {present}, not {numbers}")
    return numbers or present


def _check_address(address: str) -> None:
    """Ray itself keeps trying a wrong address for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 65536):
        raise PipelineError(
            "--ray takes auto, or the head node's HOST:PORT (usually port 6379). Ray Data does not work through "
            "ray:// or the dashboard: run this on a machine of the cluster, for example with `ray job submit`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise PipelineError(f"no Ray cluster answers at {address} ({error}). Check `ray status` there.") from error


@contextmanager
def session(address: str | None, gpus: Sequence[int] = ()) -> Iterator[Any]:
    """The `ray` module, connected. A connection that the caller already has is used, and left open."""
    ray = require("ray", "ray")
    require("ray.data", "ray")
    if ray.is_initialized():
        yield ray
        return
    with ExitStack() as stack:
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        # Ray's remarks would bury ours; its failures arrive as exceptions.
        quiet = {"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")}
        stack.enter_context(mock.patch.dict(os.environ, quiet, RAY_USAGE_STATS_ENABLED="0"))
        remarks = logging.getLogger("ray.data")
        stack.callback(remarks.setLevel, remarks.level)
        remarks.setLevel(logging.CRITICAL)
        if address is None:
            stack.enter_context(private(gpus))
            # Counting TPUs can end in a question to Google's metadata server.
            options.update(include_dashboard=False, num_gpus=len(gpus), resources={"TPU": 0})
        stack.callback(ray.shutdown)
        try:
            ray.init(address or "local", **options)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise PipelineError(f"cannot {'join' if address else 'start'} Ray: {error}") from error
        yield ray


@contextmanager
def private(gpus: Sequence[int] = ()) -> Iterator[None]:
    """While this lasts, a Ray that is started listens on loopback only, wants a token, and contacts nobody."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    settings = {
        # Despite its name, this is the switch on Linux too: off, Ray binds to loopback, and does not look for the
        # machine's address by opening a socket towards a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",  # or any user of this machine could run code through it
        "RAY_AUTH_TOKEN": _TOKEN,
        "CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[gpu].strip() if visible else str(gpu) for gpu in gpus),
    }
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # the same switch, as read on import
        # Even without a dashboard and with statistics off, this server starts and probes three clouds' metadata
        # addresses. No setting prevents that. If Ray renames the method, the patch fails rather than being skipped.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        require("ray._raylet", "ray").Config.initialize("")  # Ray 2.60 reads the token's switch on import
        yield
