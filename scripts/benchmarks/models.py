"""The models that are compared. Each is made once, with the same precision and optimisation level.

A model is named CHECKPOINT.KIND, such as yolov8n.fp16, and its files are NAME.onnx and NAME.engine. One that lies in
the work folder is used as it is.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pipeline.concurrency import cores
from pipeline.spec import Thresholds
from scripts.benchmarks.processes import run_python


class _Recipe(NamedTuple):
    export_flags: tuple[str, ...] = ()
    build_flags: tuple[str, ...] = ()
    int8: bool = False


_OUR_KINDS = {
    "fp16": _Recipe(),
    "single": _Recipe(build_flags=("--batch", "1")),
    "int8": _Recipe(int8=True),
    "runtime": _Recipe(export_flags=("--nms", "runtime")),
    "int8-runtime": _Recipe(export_flags=("--nms", "runtime"), int8=True),
    "aspect": _Recipe(export_flags=("--aspect",)),
}
# The kinds from Ultralytics' own export, with their fixed batch size. "plain" gets EfficientNMS_TRT appended.
# "dynamic" takes any batch up to its size, and any canvas.
PEER_BATCH = {"peer": 32, "peer1": 1, "plain": 32, "dynamic": 32}
PEER_THRESHOLDS = Thresholds(max_det=300)  # our conf and IoU, and Ultralytics' own limit
_PEER_MODELS = "scripts.benchmarks.peer_models"


class ModelName(NamedTuple):
    checkpoint: str
    kind: str

    @classmethod
    def parse(cls, name: str) -> "ModelName":
        return cls(*name.split("."))


@dataclass(frozen=True)
class Models:
    """`weights` and `calib` are needed only for models that are not in `work` yet."""

    weights: Path | None
    calib: Path | None
    work: Path
    opt_level: int

    def onnx(self, name: str) -> Path:
        path = self.work / f"{name}.onnx"
        if path.exists():
            return path
        if self.weights is None:
            raise RuntimeError(f"{name} is not in {self.work}, and making it needs --weights")
        model = ModelName.parse(name)
        checkpoint = self.weights / f"{model.checkpoint}.pt"
        if model.kind in _OUR_KINDS:
            run_python("-m", "pipeline", "export", checkpoint, "-o", path, *_OUR_KINDS[model.kind].export_flags)
        else:
            renamed = shutil.copyfile(checkpoint, path.with_suffix(".pt"))  # their exporter writes beside it
            run_python("-m", _PEER_MODELS, "export", renamed)
        return path

    def engine(self, name: str) -> Path:
        path = self.work / f"{name}.engine"
        if path.exists():
            return path
        recipe = _OUR_KINDS.get(ModelName.parse(name).kind)
        if recipe is None:
            run_python("-m", _PEER_MODELS, "build", self.onnx(name), self.opt_level)
            return path
        flags: list[object] = ["--opt-level", self.opt_level, *recipe.build_flags]
        if recipe.int8:
            if self.calib is None:
                raise RuntimeError(f"{name} is not in {self.work}, and making it needs --calib")
            flags += ["--int8", "--calib", self.calib]
        run_python("-m", "pipeline", "build", self.onnx(name), "-o", path, *flags)
        return path

    def engines(self, *names: str) -> list[Path]:
        """Several engines. A build keeps one core busy, so they run side by side."""
        with ThreadPoolExecutor(cores()) as threads:
            return list(threads.map(self.engine, names))
