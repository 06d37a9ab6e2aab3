"""What tracking does to the frame rate of 1080p files: one against Ultralytics' `track`, and eight with and without.

python -m scripts.benchmarks.tracked_files clip PHOTOS 1080p.mp4
python -m scripts.benchmarks.tracked_files run --model yolov8n.fp16.engine --peer yolov8n.peer1.engine --clip 1080p.mp4

`run` prints a line of JSON. Rates are frames a second, and the median of the rounds.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from pipeline import Detector
from pipeline.results import Failure
from scripts.benchmarks.models import PEER_THRESHOLDS
from scripts.benchmarks.processes import new_process
from scripts.benchmarks.turns import TO_THE_END, race, rate
from scripts.benchmarks.video import loop

FILES = 8

_WIDTH = 1920
_HEIGHT = 1080
_FPS = 30
_CLIP_FRAMES = 300
_COLUMNS = 4
_ROWS = 3
_PAN = 120  # pixels
_START_FRAMES = 32  # which the rate of one file leaves out


def write_clip(photos: Path, out: Path) -> None:
    """Write H.264 of a mosaic of the folder's first photos. The view moves in a circle, so the clip loops smoothly."""
    cell = ((_WIDTH + _PAN) // _COLUMNS, (_HEIGHT + _PAN) // _ROWS)
    cells = (cv2.resize(np.asarray(cv2.imread(str(path))), cell) for path in sorted(photos.glob("*.jpg")))
    mosaic = np.vstack([np.hstack(list(islice(cells, _COLUMNS))) for _ in range(_ROWS)])
    with av.open(str(out), "w") as output:
        stream = output.add_stream("libx264", _FPS, {"preset": "veryfast", "b": "4M", "g": str(2 * _FPS)})
        stream.codec_context.width = _WIDTH
        stream.codec_context.height = _HEIGHT
        for index in range(_CLIP_FRAMES):
            angle = 2 * math.pi * index / _CLIP_FRAMES
            left = round(_PAN / 2 * (1 + math.cos(angle)))
            top = round(_PAN / 2 * (1 + math.sin(angle)))
            view = np.ascontiguousarray(mosaic[top : top + _HEIGHT, left : left + _WIDTH], np.uint8)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(view, format="bgr24")))
        output.mux(stream.encode())


def _our_objects(detector: Detector, files: list[Path], track: bool) -> Iterator[int]:
    """The number of objects in each frame."""
    for result in detector.stream(files, track=track):
        if isinstance(result, Failure):
            raise RuntimeError(f"{result.source}: {result.error}")
        yield len(result)


def _our_rate(detector: Detector, files: list[Path], track: bool) -> float:
    """To the last record, since those of later files come out only when the first has ended."""
    skip = _START_FRAMES if len(files) == 1 else 0
    return rate(_our_objects(detector, files, track), TO_THE_END, skip=skip)


def _peer_figures(model: Path, file: Path, seconds: float, rounds: int) -> dict[str, float]:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    from ultralytics import YOLO

    peer = YOLO(model, task="detect")
    with closing(peer.track(str(file), stream=True, tracker="bytetrack.yaml", iou=PEER_THRESHOLDS.iou)) as results:
        objects = np.mean([len(result) for result in islice(results, _START_FRAMES)])
        rates = [rate(results, seconds, batch=1) for _ in range(rounds)]
    return {"ultralytics": float(np.median(rates)), "ultralytics_objects": float(objects)}


def measure(model: Path, peer: Path | None, clip: Path, loops: int, rounds: int, peer_seconds: float) -> dict[str, Any]:
    """Time files that are the clip `loops` times over."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{index}.mp4" for index in range(FILES)]
        loop(clip, loops, files[0])
        for file in files[1:]:
            os.link(files[0], file)
        with Detector(model) as detector:
            detector.warm_up()
            objects = np.mean(list(_our_objects(detector, [clip], track=True)))
            turns = {
                "one": partial(_our_rate, detector, files[:1], False),
                "one_tracked": partial(_our_rate, detector, files[:1], True),
                "eight": partial(_our_rate, detector, files, False),
                "eight_tracked": partial(_our_rate, detector, files, True),
            }
            figures = {"objects": objects, **race(rounds, turns)}
        figures["eight_tracked_share"] = figures["eight_tracked"] / figures["eight"]
        if peer is not None:
            print(f"before the peer's turn: {figures}", file=sys.stderr)
            long_file = Path(folder) / "long.mp4"
            loop(clip, loops * rounds * 2, long_file)
            with new_process() as process:
                figures |= process.submit(_peer_figures, peer, long_file, peer_seconds, rounds).result()
            figures["times_ultralytics"] = figures["one_tracked"] / figures["ultralytics"]
    return {name: round(float(value), 2) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("clip").add_argument
    add("photos", type=Path, help=f"a folder with at least {_COLUMNS * _ROWS} JPEGs")
    add("out", type=Path)
    add = commands.add_parser("run").add_argument
    add("--model", type=Path, required=True, help="an engine, or an ONNX file")
    add("--peer", type=Path, help="the same network from Ultralytics' own export: see peer_models.py")
    add("--clip", type=Path, required=True)
    add("--loops", type=int, default=3, help="how many times each file repeats the clip")
    add("--rounds", type=int, default=3)
    add("--peer-seconds", type=float, default=1.5, help="for each round")
    args = parser.parse_args()
    if args.command == "clip":
        write_clip(args.photos, args.out)
    else:
        print(json.dumps(measure(args.model, args.peer, args.clip, args.loops, args.rounds, args.peer_seconds)))


if __name__ == "__main__":
    main()
