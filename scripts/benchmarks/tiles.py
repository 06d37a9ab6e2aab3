"""Tiles against SAHI, on mosaics of labelled photos. docs/tiles.md gives the method.

    python -m scripts.benchmarks.tiles --data DIR --engine OURS --peer-engine THEIRS [PART...]
    python -m scripts.benchmarks.tiles --data DIR --onnx OURS --peer-onnx THEIRS [PART...]

Each part runs in a process of its own, under a time limit, and ends with one line of JSON. Without parts, all run
for which the models are given.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from scripts.benchmarks import tile_parts
from scripts.benchmarks.tile_parts import Setup


class Part(NamedTuple):
    measure: Callable[[Setup], dict[str, Any]]
    models: tuple[str, ...]  # the fields of `Setup` that it needs
    time_limit: int  # seconds


PARTS = {
    "engine": Part(tile_parts.engine_alone, ("engine",), 20),
    "api": Part(tile_parts.through_api, ("engine",), 20),
    "cli": Part(tile_parts.through_cli, ("engine",), 20),
    "sahi": Part(tile_parts.sahi_on_gpu, ("peer_engine",), 40),
    "accuracy": Part(tile_parts.accuracy, ("onnx",), 1800),
    "sahi-accuracy": Part(tile_parts.sahi_accuracy, ("onnx", "peer_onnx"), 1800),
    "cpu": Part(tile_parts.cpu_speed, ("onnx", "peer_onnx"), 900),
    "merging": Part(tile_parts.merging, ("onnx",), 300),
    "memory": Part(tile_parts.memory, ("onnx",), 1800),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--data", type=Path, required=True, help="a folder with COCO's instances.json and images/")
    parser.add_argument("--engine", type=Path, help="ours")
    parser.add_argument("--peer-engine", type=Path, help="Ultralytics', for batches of 1 to 32")
    parser.add_argument("--onnx", type=Path, help="ours")
    parser.add_argument("--peer-onnx", type=Path, help="Ultralytics' export of the same network")
    parser.add_argument("--files", type=int, default=288, help="the JPEGs that our engine gets (default: 288)")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)  # the part that this process is, and its folder
    args = parser.parse_intermixed_args()

    if args.inside:
        name, work = args.inside
        setup = Setup(args.data, Path(work), args.files, args.engine, args.peer_engine, args.onnx, args.peer_onnx)
        with redirect_stdout(sys.stderr):
            figures = PARTS[name].measure(setup)
        print(json.dumps(figures))
        return 0

    possible = [name for name, part in PARTS.items() if all(getattr(args, model) for model in part.models)]
    names = args.parts or possible
    if not names or not set(names) <= set(possible):
        parser.error(f"the models that are given allow these parts: {', '.join(possible) or 'none'}")
    failed = False
    with tempfile.TemporaryDirectory() as work:
        for name in names:
            start = time.perf_counter()
            figures = _in_own_process(name, work)
            failed |= "error" in figures
            print(json.dumps({"part": name, **figures, "seconds": round(time.perf_counter() - start, 1)}), flush=True)
    return int(failed)


def _in_own_process(name: str, work: str) -> dict[str, Any]:
    """A part's figures, or else its "error"."""
    words = [sys.executable, "-m", "scripts.benchmarks.tiles", *sys.argv[1:], "--inside", name, work]
    pipe = subprocess.PIPE
    with subprocess.Popen(words, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as process:
        try:
            output, messages = process.communicate(timeout=PARTS[name].time_limit)
        except subprocess.TimeoutExpired:
            return {"error": f"it took over {PARTS[name].time_limit} s"}
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with any process that it started
    results = [line for line in output.splitlines() if line.startswith("{")]  # TensorRT may print there too
    if not results:
        return {"error": f"exit {process.returncode}: {messages[-1500:]}"}
    return json.loads(results[-1])


if __name__ == "__main__":
    sys.exit(main())
