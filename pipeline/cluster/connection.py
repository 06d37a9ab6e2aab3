"""Joining a Ray cluster, or starting a private one that talks to nothing but this machine."""

import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from pipeline.errors import PipelineError, require

_TOKEN = secrets.token_hex(32)  # one for the process: Ray reads it only once


@contextmanager
def connected(address: str | None, gpus: Sequence[int] = ()) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address` or else to a private Ray with these GPUs.

    A connection that the caller already has is used, and left open. The process's environment is changed only while
    Ray starts, not during the block.
    """
    ray = require("ray", "ray")
    require("ray.data", "ray")
    if ray.is_initialized():
        yield ray
        return
    with _quiet_driver():
        try:
            _connect(ray, address, gpus)
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def starting_privately(gpus: Sequence[int] = ()) -> Iterator[None]:
    """A Ray that is started in this block listens on loopback only, wants a token, and contacts nobody."""
    variables = {
        # Despite its name, this is the switch on Linux too: off, Ray binds to loopback, and does not look for the
        # machine's address by opening a socket towards a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",  # or any user of this machine could run code through it
        "RAY_AUTH_TOKEN": _TOKEN,
        "CUDA_VISIBLE_DEVICES": _visible_devices(gpus),
    }
    constants = require("ray._private.ray_constants", "ray")
    node = require("ray._private.node", "ray").Node
    with (
        _environment(variables),
        _replaced(constants, "ENABLE_RAY_CLUSTER", False),  # the first switch, as Ray read it on import
        # Even without a dashboard and with statistics off, this server starts and probes three clouds' metadata
        # addresses. No setting prevents that.
        _replaced(node, "start_api_server", lambda *_, **__: None),
    ):
        require("ray._raylet", "ray").Config.initialize("")  # Ray 2.60 reads the token's switch on import
        yield


def _connect(ray: Any, address: str | None, gpus: Sequence[int]) -> None:
    # Ray's remarks would bury ours; its failures arrive as exceptions.
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    log_level = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
    with ExitStack() as starting:
        starting.enter_context(_environment({"RAY_BACKEND_LOG_LEVEL": log_level}))
        if address is None:
            starting.enter_context(starting_privately(gpus))
            options["include_dashboard"] = False
            options["num_gpus"] = len(gpus)
            options["resources"] = {"TPU": 0}  # counting them can end in a question to Google's metadata server
        try:
            ray.init(address or "local", **options)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise PipelineError(f"cannot {'join' if address else 'start'} Ray: {error}") from error


@contextmanager
def _quiet_driver() -> Iterator[None]:
    """Keep Ray Data in this process from logging, and from gathering usage statistics.

    It asks whether it may gather them all through a job, and the only public switch is an environment variable.
    """
    usage = require("ray._common.usage.usage_lib", "ray")
    disabled = usage.UsageStatsEnabledness.DISABLED_EXPLICITLY
    logger = logging.getLogger("ray.data")
    level = logger.level
    with _replaced(usage, "_usage_stats_enabledness", lambda: disabled):
        logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            logger.setLevel(level)


def _visible_devices(gpus: Sequence[int]) -> str:
    """The value of CUDA_VISIBLE_DEVICES that leaves only these of the GPUs that are visible now."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not visible:
        return ",".join(map(str, gpus))
    names = visible.split(",")
    return ",".join(names[gpu].strip() for gpu in gpus)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set variables for the length of the block. Those that Ray sets meanwhile are put back too."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace one of Ray's attributes for the length of the block. If Ray has renamed it, this fails."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
