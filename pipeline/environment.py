"""What a machine brings along: NVIDIA's driver, and packages that come under several names.

setup.py and scripts/environment.sh use this before anything is installed, so it needs only the standard library.
"""

import ctypes
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_JETSON_RELEASE = Path("/etc/nv_tegra_release")
_CONTAINER_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

# For each module, the packages that install it, the plainest first. Such twins overwrite each other unnoticed by pip.
TWINS = {
    "cv2": ("opencv-python-headless", "opencv-python", "opencv-contrib-python-headless", "opencv-contrib-python"),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-directml"),
    "ultralytics": ("ultralytics-opencv-headless", "ultralytics"),
    "tensorrt": ("tensorrt-cu13", "tensorrt-cu12"),
}


class Package(NamedTuple):
    name: str
    version: str


def providers(module: str, path: list[str] | None = None) -> list[Package] | None:
    """Which of a module's `TWINS` have installed the copy that Python imports from `path` (default: `sys.path`).

    Returns None if the module is missing, and an empty list if it came some other way: from apt, conda, JetPack or a
    source build. More than one package is a clash.
    """
    from importlib import machinery, metadata  # slow to import, and seldom needed

    for folder in sys.path if path is None else path:
        packages = []
        for name in TWINS[module]:
            for distribution in metadata.distributions(name=name, path=[folder]):
                if (distribution.read_text("INSTALLER") or "").strip() != "conda":  # which poses as all twins at once
                    packages.append(Package(name, distribution.version))
        spec = machinery.PathFinder.find_spec(module, [folder])
        if packages or (spec and spec.origin):  # without an origin, it is only a folder that an uninstall left
            return packages
    return None


@cache
def driver_cuda() -> int | None:
    """The newest major version of CUDA that NVIDIA's driver runs; None without a driver. It does not start CUDA."""
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000 or None


def is_jetson() -> bool:
    return _JETSON_RELEASE.exists()


def available_memory() -> int:
    """The bytes of host memory that new processes can have, within a container's limit. 0 if that is not known."""
    amounts = []
    with suppress(OSError, IndexError):
        amounts.append(1024 * int(re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]))
    for limit in _CONTAINER_MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            amounts.append(int(Path(limit).read_text()))
    return min(amounts, default=0)


def gpu_extra() -> str:
    """The extra that gives this machine engines: for its driver, and without TensorRT where it has its own."""
    extra = "gpu"
    if is_jetson() or providers("tensorrt") == []:
        extra += "-system"
    if driver_cuda() == 12:
        extra += "-cu12"
    return extra


def ultralytics_package(path: list[str] | None = None) -> str | None:
    """The package of Ultralytics that asks for the OpenCV which is installed. None if each would bring a second."""
    opencv = providers("cv2", path)
    if opencv is None:
        return "ultralytics-opencv-headless"
    names = [package.name for package in opencv]
    if "opencv-python" in names:
        return "ultralytics"
    if "opencv-python-headless" in names:
        return "ultralytics-opencv-headless"
    return None
