"""Times `eval` beside Ultralytics' `val`, and `plot()` beside theirs, each in a fresh process. Prints JSON.

    python -m scripts.benchmarks.everyday --engine OURS --peer-engine THEIRS --data DIR

DIR has `images/`, `labels/` with a `data.yaml`, and the same labels in `instances.json`. Its images are repeated
through hard links. Scoring is timed from the start of the process to its end; `plot()` for each call, with the same
pixels and boxes on both sides. A measurement that fails or runs out of time gets an "error", and the others go on.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from typing import Any

from pipeline.text import read_yaml
from scripts.benchmarks.folders import Folders

_CONTESTANTS = "scripts.benchmarks.everyday_contestants"
_OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
_MOST_OF_THE_TIME = 0.35  # that any one measurement before the last may take


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True, help="ours; or an ONNX file, for a trial on the CPU")
    parser.add_argument("--peer-engine", type=Path, required=True, help="the same model as Ultralytics exports it")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--count", type=int, default=5000, help="images to score (default: 5000)")
    parser.add_argument("--batch", type=int, default=32, help="for Ultralytics' val (default: 32)")
    parser.add_argument("--seconds", type=float, default=57, help="for everything together (default: 57)")
    args = parser.parse_args()

    deadline = time.monotonic() + args.seconds
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        _make_dataset(args.data, work, args.count)
        evaluate = ("pipeline", "eval", "--model", args.engine, "--json", "--data")
        boxes = work / "boxes.pickle"
        commands = {
            "eval_yolo": (*evaluate, work / "data.yaml"),
            "eval_coco": (*evaluate, work / "instances.json"),
            "plot": (_CONTESTANTS, "plot", args.engine, args.data / "images", boxes),
            "ultralytics_plot": (_CONTESTANTS, "ultralytics_plot", boxes),
            "ultralytics_val": (_CONTESTANTS, "ultralytics_val", args.peer_engine, work / "data.yaml", args.batch),
        }
        for name, words in commands.items():
            seconds = deadline - time.monotonic()
            if name != "ultralytics_val":  # by far the slowest, so it comes last and gets all that is left
                seconds = min(seconds, _MOST_OF_THE_TIME * args.seconds)
            results[name] = _measure(words, seconds, work)
            print(name, results[name], file=sys.stderr)
        print(json.dumps({"images": args.count, **results, "times_as_fast": _ratios(results)}, indent=1), flush=True)
    return int(any("error" in result for result in results.values()))


def _make_dataset(data: Path, work: Path, count: int) -> None:
    """Repeat the dataset to `count` images, with its labels in YOLO's format and in COCO's."""
    images = Folders(data / "images", work).get("coco", count).rename(work / "images")
    (work / "labels").mkdir()
    coco = json.loads((data / "instances.json").read_text())
    entries = {entry["file_name"]: entry for entry in coco["images"]}
    annotations = defaultdict(list)
    for annotation in coco["annotations"]:
        annotations[annotation["image_id"]].append(annotation)

    repeated = {"images": [], "annotations": [], "categories": coco["categories"]}
    first_labels: dict[Path, Path] = {}
    originals = cycle(sorted((data / "images").iterdir()))
    for number, (image, original) in enumerate(zip(sorted(images.iterdir()), originals, strict=False)):
        entry = entries[original.name]
        repeated["images"].append({**entry, "id": number, "file_name": image.name})
        repeated["annotations"] += [{**annotation, "image_id": number} for annotation in annotations[entry["id"]]]
        labels = data / "labels" / f"{original.stem}.txt"
        target = work / "labels" / f"{image.stem}.txt"
        if original in first_labels:
            target.hardlink_to(first_labels[original])
        elif labels.exists():
            target.write_bytes(labels.read_bytes())
            first_labels[original] = target
    (work / "instances.json").write_text(json.dumps(repeated))
    names = read_yaml(data / "data.yaml")["names"]
    (work / "data.yaml").write_text(json.dumps({"path": str(work), "train": "images", "val": "images", "names": names}))


def _measure(words: tuple[object, ...], seconds: float, work: Path) -> dict[str, Any]:
    """Run a module whose output is a JSON object, for at most so many seconds."""
    if seconds <= 0:
        return {"error": "no time was left"}
    command = [sys.executable, "-m", *map(str, words)]
    environment = {**os.environ, **_OFFLINE, "YOLO_CONFIG_DIR": str(work)}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return {"error": "it ran out of time", "more_than_seconds": round(seconds, 2)}
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its data loaders
    elapsed = time.perf_counter() - start
    if process.returncode:
        return {"error": f"exit {process.returncode}: {err[-800:]}"}
    fields = json.loads(out[out.rfind("\n{") + 1 :])  # TensorRT may have logged before it
    wanted = ("map50_95", "conf", "max_det", "images", "call_seconds", "median_ms", "boxes")
    return {"seconds": round(elapsed, 2), **{name: fields[name] for name in wanted if name in fields}}


def _ratios(results: dict[str, Any]) -> dict[str, float]:
    """Ultralytics' time over ours, where both were measured."""
    pairs = [
        ("eval_yolo", "ultralytics_val", "seconds"),
        ("eval_coco", "ultralytics_val", "seconds"),
        ("plot", "ultralytics_plot", "median_ms"),
    ]
    return {
        ours: round(results[theirs][unit] / results[ours][unit], 2)
        for ours, theirs, unit in pairs
        if unit in results[ours] and unit in results[theirs]
    }


if __name__ == "__main__":
    sys.exit(main())
