"""Time this project beside Ultralytics, an expert's baseline and the hardware's ceilings.

    python -m scripts.benchmark --weights DIR --photos DIR --calib DIR --labels FILE --clip FILE [SECTION...]

docs/performance.md gives the method. Models and folders are made once and kept in --work.
"""

import argparse
import json
import os
import sys
import time
import traceback
from pathlib import Path

from scripts.benchmarks.folders import Folders
from scripts.benchmarks.models import Models
from scripts.benchmarks.sections import Sections

SECTIONS = [name for name, member in vars(Sections).items() if callable(member) and not name.startswith("_")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    add(
        "--weights",
        type=Path,
        required=True,
        help=".pt files: yolov8n, yolov8s, yolov8n-seg, yolo11n-pose, yolov5s-focus",
    )
    add("--photos", type=Path, required=True, help="COCO JPEGs")
    add("--calib", type=Path, required=True, help="other photos, for INT8")
    add("--labels", type=Path, help="COCO JSON for the photos")
    add("--clip", type=Path, help="a 1080p H.264 video")
    add("--work", type=Path, default=Path("runs/benchmark"))
    add("--opt-level", type=int, default=0)
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=1, help="the unit of time for one turn")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    (work := args.work.resolve() / f"level{args.opt_level}").mkdir(parents=True, exist_ok=True)
    models, folders = Models(args.weights, args.calib, work, args.opt_level), Folders(args.photos, args.work.resolve())
    sections, failed = Sections(models, folders, args.labels, args.clip, args.rounds, args.seconds), False
    for name in args.sections or SECTIONS:
        start = time.perf_counter()
        try:
            figures = json.loads(json.dumps(getattr(sections, name)()), parse_float=lambda text: round(float(text), 3))
            print(json.dumps({name: figures}), flush=True)
        except Exception:  # one failure must not cost the other sections
            traceback.print_exc()
            failed = True
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
