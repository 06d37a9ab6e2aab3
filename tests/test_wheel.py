"""The package as users get it: a wheel, installed and run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT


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
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    pip("wheel", folder, "--no-build-isolation", "--wheel-dir", folder / "dist")
    (path,) = (folder / "dist").iterdir()
    return path


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (file for file in (ROOT / "pipeline").rglob("*.*") if "__pycache__" not in file.parts)
    assert packed == {file.relative_to(ROOT).as_posix() for file in files}
    assert {"pipeline/py.typed", "pipeline/gpu/kernels/letterbox.cu"} <= packed


def test_the_console_script_runs_outside_the_checkout(wheel, exported, tmp_path):
    site = tmp_path / "site"
    pip("install", wheel, "--target", site, "--no-compile")
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))

    def output(*words):
        return subprocess.check_output(words, cwd=tmp_path, env={**os.environ, "PYTHONPATH": paths}, text=True)

    assert output(sys.executable, "-c", "import pipeline; print(pipeline.__file__)").startswith(str(site))
    model, image = exported(ROOT / "weights" / "demo.pt"), ROOT / "samples" / "images" / "scene00.jpg"
    record = json.loads(output(site / "bin" / "pipeline", "detect", image, "--model", model))
    labels = (ROOT / "samples" / "labels" / "scene00.txt").read_text().splitlines()
    assert sorted(found["class_id"] for found in record["detections"]) == sorted(int(row[0]) for row in labels)
