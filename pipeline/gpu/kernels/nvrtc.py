"""NVRTC, called directly: NVIDIA's bindings take the newest one installed, whose code an older driver cannot load."""

import ctypes
import sys
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from pipeline.errors import PipelineError, install_command, require

_WHEEL_12 = "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"  # where nvidia-cuda-nvrtc-cu12 puts it


@cache
def _library(newest: int | None) -> ctypes.CDLL:
    if newest == 12:  # on Linux, torch brings NVRTC 13 beside it
        for name in [*(Path(folder, _WHEEL_12) for folder in sys.path), Path(_WHEEL_12).name]:
            with suppress(OSError):
                return ctypes.CDLL(str(name))
    finder = require("cuda.pathfinder", "gpu")
    try:
        library = ctypes.CDLL(finder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (finder.DynamicLibNotFoundError, OSError) as error:
        raise PipelineError(f"cannot load NVRTC. Install it: {install_command('gpu')}") from error
    major = c_int()
    library.nvrtcVersion(byref(major), byref(c_int()))
    if newest is not None and major.value > newest:
        raise PipelineError(
            f"this driver and GPU need NVRTC {newest}, and there is only {major.value}. "
            f"Install it: {install_command('gpu-cu12')}"
        )
    return library


def compile_cubin(source: str, options: list[str], newest: int | None) -> bytes:
    """Compile CUDA source to machine code, with an NVRTC whose major version is at most `newest` (None: any)."""
    library = _library(newest)
    program = c_void_p()
    library.nvrtcCreateProgram(byref(program), source.encode(), None, 0, None, None)
    try:
        words = (c_char_p * len(options))(*(option.encode() for option in options))
        if library.nvrtcCompileProgram(program, len(options), words):
            log = " ".join(_result(library, program, "ProgramLog").rstrip(b"\0").decode(errors="replace").split())
            raise PipelineError(f"NVRTC cannot compile for this GPU ({log}). Install a CUDA version that supports it.")
        return _result(library, program, "CUBIN")
    finally:
        library.nvrtcDestroyProgram(byref(program))


def _result(library: ctypes.CDLL, program: c_void_p, kind: str) -> bytes:
    size = c_size_t()
    library[f"nvrtcGet{kind}Size"](program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    library[f"nvrtcGet{kind}"](program, buffer)
    return buffer.raw
