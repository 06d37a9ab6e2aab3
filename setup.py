"""Fits the requirements in setup.cfg to the environment that pip is installing into.

No requirement can say "any OpenCV". Asked for one, pip writes it over the one that is there, and so with ONNX Runtime,
Ultralytics and TensorRT. Those that the environment has under another name are therefore left out.
"""

import json
import re
import subprocess
import sys
from configparser import ConfigParser
from importlib import metadata
from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from pipeline.environment import TWINS, providers, ultralytics_package  # noqa: E402

MODULE_OF = {package: module for module, packages in TWINS.items() for package in packages}
# What importing Ultralytics' layers takes, beyond our own requirements.
ULTRALYTICS_NEEDS = ["matplotlib", "psutil", "requests", "torchvision"]


def target_path() -> list[str]:
    """The environment's `sys.path`. pip hides it from a build with environment variables, which -E ignores."""
    script = "import json, sys; print(json.dumps(sys.path[1:]))"
    printed = subprocess.check_output([sys.executable, "-E", "-c", script])
    return json.loads(printed.splitlines()[-1])


def fit(requirement: str, path: list[str]) -> list[str]:
    """What to ask pip for in place of one requirement."""
    name = re.split(r"[^\w-]", requirement)[0]
    module = MODULE_OF.get(name)
    if module is None:
        return [requirement]
    installed = providers(module, path)
    has_twin = installed is not None and [package.name for package in installed] != [name]
    if module != "ultralytics":
        return [] if has_twin else [requirement]
    fitting = ultralytics_package(path)
    if has_twin or fitting is None or (installed and fitting != name):
        return ULTRALYTICS_NEEDS
    return [requirement.replace(name, fitting)]


def fit_all(lines: str, path: list[str]) -> list[str]:
    return [fitted for line in lines.splitlines() if line for fitted in fit(line, path)]


def has_numpy_1(path: list[str]) -> bool:
    numpy = next(iter(metadata.distributions(name="numpy", path=path)), None)
    return numpy is not None and numpy.version.startswith("1.")


def main() -> None:
    config = ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    path = target_path()
    declared = config["options"]["install_requires"]
    required = fit_all(declared, path)
    if required != declared.strip().splitlines() and has_numpy_1(path):
        required.append("numpy<2")  # what is kept may be compiled for it, and would no longer import
    extras = {extra: fit_all(lines, path) for extra, lines in config["options.extras_require"].items()}
    setup(install_requires=required, extras_require=extras)


main()
