"""Time this project beside Ultralytics, an expert's baseline and the hardware's ceilings.

    python -m scripts.benchmark --weights DIR --photos DIR --calib DIR --labels FILE --clip FILE [SECTION...]

docs/performance.md gives the method. Each section prints one line of JSON. Models and folders are made once and kept
in --work. An engine that lies there under its name, such as level3/yolov8n.fp16.engine, is used as it is.
"""

import argparse
import json
import os
import sys
import time
import traceback
from contextlib import closing
from pathlib import Path

from scripts.benchmarks.folders import Folders
from scripts.benchmarks.models import Models
from scripts.benchmarks.peers import PeerProcess
from scripts.benchmarks.sections import Section, Sections

SECTIONS = [name for name, member in vars(Sections).items() if callable(member) and not name.startswith("_")]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    add("--weights", type=Path, help=".pt files: yolov8n, yolov8s, yolov8n-seg, yolo11n-pose, yolov5s-focus")
    add("--photos", type=Path, required=True, help="COCO JPEGs")
    add("--calib", type=Path, help="other photos, for INT8")
    add("--labels", type=Path, help="COCO JSON for the photos")
    add("--clip", type=Path, help="a 1080p H.264 video")
    add("--work", type=Path, default=Path("runs/benchmark"), help="default: %(default)s")
    add("--opt-level", type=int, default=3, help="of all engines (default: %(default)s)")
    add("--rounds", type=int, default=3, help="turns for each contestant (default: %(default)s)")
    add("--seconds", type=float, default=1, help="the unit of time for one turn (default: %(default)s)")
    args = parser.parse_args()
    for name in args.sections:
        if name not in SECTIONS:
            parser.error(f"there is no section {name}")
    return args


def main() -> int:
    args = _parse()
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    work = args.work.resolve()
    models = Models(args.weights, args.calib, work / f"level{args.opt_level}", args.opt_level)
    models.work.mkdir(parents=True, exist_ok=True)
    folders = Folders(args.photos, work)

    status = 0
    with closing(PeerProcess()) as peer_process:
        sections = Sections(models, folders, peer_process, args.labels, args.clip, args.rounds, args.seconds)
        for name in args.sections or SECTIONS:
            start = time.perf_counter()
            try:
                figures = getattr(sections, name)()
                print(json.dumps({name: _rounded(figures)}), flush=True)
            except Exception:  # one failure must not cost the other sections
                traceback.print_exc()
                peer_process.close()  # it may have died, or be left in a bad state
                status = 1
            print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return status


def _rounded(figures: Section) -> Section:
    return json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))


if __name__ == "__main__":
    sys.exit(main())
