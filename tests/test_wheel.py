"""The package as users get it: a wheel, installed and run away from the checkout."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from configparser import ConfigParser
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import pipeline
from pipeline.environment import TWINS
from tests.sites import make_site
from tests.support import DEMO, ROOT


def pip(*words):
    offline = ["--no-deps", "--no-index", "--disable-pip-version-check"]
    done = subprocess.run([sys.executable, "-m", "pip", *map(str, words), *offline], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From a copy, so that no earlier build's leftovers can supply a file, and none are left."""
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("pipeline", "scripts", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    pip("wheel", folder, "--no-build-isolation", "--wheel-dir", folder / "dist")
    (path,) = (folder / "dist").iterdir()
    return path


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (file for file in (ROOT / "pipeline").rglob("*.*") if "__pycache__" not in file.parts)
    assert packed == {file.relative_to(ROOT).as_posix() for file in files}
    assert {"pipeline/py.typed", "pipeline/gpu/kernels/letterbox.cu"} <= packed


def test_the_version_is_the_packages(wheel):
    assert wheel.name.split("-")[1] == pipeline.__version__


def declared(section, name):
    config = ConfigParser()
    config.read(ROOT / "setup.cfg")
    return [Requirement(line) for line in config[section][name].splitlines() if line]


def test_all_that_the_package_imports_is_declared():
    requirements = declared("options", "install_requires")
    for extra in ("export", "gpu", "serve", "ray"):
        requirements += declared("options.extras_require", extra)
    names = {canonicalize_name(requirement.name) for requirement in requirements}
    imported = set()
    for path in (ROOT / "pipeline").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
    imported -= {*sys.stdlib_module_names, "pipeline", "supervision"}  # whoever asks for supervision's objects has it
    packages = metadata.packages_distributions() | TWINS
    undeclared = [
        module for module in imported if names.isdisjoint(map(canonicalize_name, packages.get(module, [module])))
    ]
    assert "numpy" in imported and not undeclared


HEADLESS = {"opencv-python-headless", "onnxruntime", "ultralytics-opencv-headless", "tensorrt-cu13", "tensorrt-cu12"}


@pytest.mark.parametrize(
    ("installed", "asked_for"),
    [
        ([], HEADLESS),
        (["opencv-python-headless", "onnxruntime", "ultralytics-opencv-headless", "numpy"], HEADLESS),
        (["opencv-python", "onnxruntime-gpu", "ultralytics", "tensorrt-cu12"], {"tensorrt-cu12"}),
        (["opencv-python"], {"onnxruntime", "ultralytics", "tensorrt-cu13", "tensorrt-cu12"}),
        (["opencv-contrib-python", "ultralytics-opencv-headless", "tensorrt-cu13"], {"onnxruntime", "tensorrt-cu13"}),
        (["system:cv2", "system:tensorrt", "numpy"], {"onnxruntime", "numpy<2"}),
    ],
)
def test_an_environment_keeps_its_twins(installed, asked_for, tmp_path):
    """setup.py runs in a real virtual environment, whose packages are hidden from it as pip hides them."""
    venv.create(tmp_path / "venv", symlinks=os.name != "nt")
    paths = sysconfig.get_paths(
        "nt" if os.name == "nt" else "posix_prefix", dict.fromkeys(["base", "platbase"], tmp_path / "venv")
    )
    make_site(Path(paths["purelib"]), *installed)
    tools = str(Path(metadata.distribution("setuptools").locate_file("")))
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.path[:] = [p for p in sys.path if p != {paths['purelib']!r}] + [{tools!r}]"
    )
    words = [Path(paths["scripts"], "python"), "setup.py", "-q", "egg_info", "--egg-base", tmp_path]
    subprocess.run(words, cwd=ROOT, env={**os.environ, "PYTHONPATH": str(tmp_path)}, check=True)

    lines = metadata.PathDistribution(next(tmp_path.glob("*.egg-info"))).requires
    names = {Requirement(line).name for line in lines}
    twins = {name for packages in TWINS.values() for name in packages}
    assert (names & twins) | ({"numpy<2"} & set(lines)) == asked_for
    assert {"onnx", "torch", "nvidia-nvjpeg"} <= names


def follow_dockerfile(root, site):
    """Do the Dockerfile's steps under `root`, with this environment in place of its base image and of all downloads.

    Returns a function that runs the entry point.
    """
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    variables = os.environ | {
        "PATH": os.pathsep.join([str(site / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "PIP_TARGET": str(site),
        "PIP_NO_DEPS": "1",
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # which is how pip spells "no isolation"
    }
    for step, text in re.findall(r"^([A-Z]+) (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        if step in ("ARG", "ENV"):
            variables.update([text.split("=", 1)])
        elif step == "WORKDIR":
            folder = root / text.lstrip("/")
            folder.mkdir(parents=True)
        elif step == "COPY":
            *sources, target = text.split()
            assert set(sources) <= set(allowed)
            for source in sources:
                copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
                copy(ROOT / source, folder / target)
        elif step == "RUN":
            subprocess.run(text, shell=True, cwd=folder, env=variables, check=True)
        elif step == "ENTRYPOINT":
            entry = json.loads(text)
        else:
            assert step == "FROM"
    assert all(declared("options.extras_require", extra) for extra in variables["EXTRAS"].split(","))
    assert (site / "bin" / entry[0]).exists()
    return lambda *words, entry=entry: subprocess.check_output([*entry, *words], cwd=folder, env=variables, text=True)


def test_the_dockerfiles_steps_give_a_command_that_runs_outside_the_checkout(exported, tmp_path):
    site = tmp_path / "site"
    run = follow_dockerfile(tmp_path, site)
    assert run("-c", "import pipeline; print(pipeline.__file__)", entry=["python"]).startswith(str(site))
    image = ROOT / "samples" / "images" / "scene00.jpg"
    record = json.loads(run("detect", image, "--model", exported(DEMO)))
    labels = (ROOT / "samples" / "labels" / "scene00.txt").read_text().splitlines()
    assert sorted(found["class_id"] for found in record["detections"]) == sorted(int(row[0]) for row in labels)
