"""The models that are compared. Each is made once, in the work folder, with the same precision and level."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from pipeline.build.builder import Settings, prepare
from pipeline.concurrency import cores
from pipeline.files import write_atomic
from pipeline.gpu import trt
from pipeline.graph.ops import Ops, gs, to_model
from pipeline.spec import DETECTIONS, Thresholds

# A model is named CHECKPOINT.KIND. These kinds are ours, by their flags for `export`.
OURS = {
    "fp16": [],
    "single": [],
    "int8": [],
    "runtime": ["--nms", "runtime"],
    "int8-runtime": ["--nms", "runtime"],
    "aspect": ["--aspect"],
}
# These are Ultralytics' own export, by their fixed batch size; "plain" gets EfficientNMS_TRT appended.
THEIRS = {"peer": 32, "peer1": 1, "plain": 32}


def run(*words: object) -> "subprocess.CompletedProcess[str]":
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode > 1 or "Traceback" in done.stderr:
        raise RuntimeError(f"{' '.join(map(str, words))}: {done.stderr[-1500:]}")
    return done


@dataclass(frozen=True)
class Models:
    weights: Path
    calib: Path
    work: Path
    level: int

    def onnx(self, name: str) -> Path:
        stem, kind = name.split(".")
        path = self.work / f"{name}.onnx"
        if path.exists():
            return path
        if kind in OURS:
            run("-m", "pipeline", "export", self.weights / f"{stem}.pt", "-o", path, *OURS[kind])
        else:
            checkpoint = shutil.copyfile(self.weights / f"{stem}.pt", path.with_suffix(".pt"))
            run("-m", __name__, "export", checkpoint, kind)
        return path

    def engine(self, name: str) -> Path:
        kind, path = name.split(".")[1], self.work / f"{name}.engine"
        if path.exists():
            return path
        if kind in OURS:
            flags = ["--int8", "--calib", self.calib] if "int8" in kind else ["--batch", 1] if kind == "single" else []
            run("-m", "pipeline", "build", self.onnx(name), "-o", path, "--opt-level", self.level, *flags)
        else:
            run("-m", __name__, "build", self.onnx(name), self.level)
        return path

    def engines(self, *names: str) -> list[Path]:
        """A build keeps one core busy, so they run side by side."""
        with ThreadPoolExecutor(cores()) as threads:
            return list(threads.map(self.engine, names))


def _export_theirs(checkpoint: Path, kind: str) -> None:
    from ultralytics import YOLO

    from pipeline.export.simplify import simplify

    path = YOLO(checkpoint).export(format="onnx", batch=THEIRS[kind], opset=17, simplify=False, device="cpu")
    exported = onnx.load(path)
    model = simplify(exported)
    if kind == "plain":
        graph, limits = gs.import_onnx(model), Thresholds()
        ops = Ops(graph)
        rows = ops("Transpose", graph.outputs[0], perm=[0, 2, 1])
        rules = {"score_threshold": limits.conf, "iou_threshold": limits.iou, "max_output_boxes": limits.max_det}
        fixed = {"plugin_version": "1", "background_class": -1, "score_activation": 0, "box_coding": 1}
        boxes, scores = ops.slice(rows, 0, 4), ops.slice(rows, 4, graph.outputs[0].shape[1])
        graph.outputs = ops("EfficientNMS_TRT", boxes, scores, outputs=4, **rules, **fixed)
        for output, name, dtype in zip(graph.outputs, DETECTIONS, ("i4", "f4", "f4", "i4"), strict=True):
            output.name, output.dtype = name, np.dtype(dtype)
        model = to_model(graph)
    onnx.helper.set_model_props(model, {entry.key: entry.value for entry in exported.metadata_props})
    onnx.save(model, path)


def _build_theirs(path: Path, level: int) -> None:
    """As their exporter builds: on TensorRT 8, FP16 wherever the builder likes."""
    import ast

    model, weak = onnx.load(path), not trt.strongly_typed()
    builder, (network, _parser), config = prepare(model, None, {}, Settings("fp32" if weak else "fp16", level))
    if weak:
        config.set_flag(trt.api().BuilderFlag.FP16)
        config.set_flag(trt.api().BuilderFlag.TF32)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError(trt.complaint())
    stored = {entry.key: entry.value for entry in model.metadata_props}
    literals = ("stride", "batch", "imgsz", "names", "channels", "args", "kpt_shape")
    header = json.dumps({"task": stored["task"], **{k: ast.literal_eval(stored[k]) for k in literals if k in stored}})
    prefix = b"" if path.stem.endswith("plain") else len(header).to_bytes(4, "little") + header.encode()
    write_atomic(path.with_suffix(".engine"), prefix + bytes(plan))


if __name__ == "__main__":
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
    if sys.argv[1] == "export":
        _export_theirs(Path(sys.argv[2]), sys.argv[3])
    else:
        _build_theirs(Path(sys.argv[2]), int(sys.argv[3]))
