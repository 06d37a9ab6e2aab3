"""RF-DETR Nano from a folder of JPEGs: our `stream`, our engine alone, and the `rfdetr` package on the same GPU.

    python -m scripts.benchmarks.detr ENGINE CHECKPOINT --photos DIR [--peer-python FILE] [--peer-path DIR]

The engine is built from the ONNX file that `rfdetr` exports for the checkpoint. The package streams the folder through
a predictor from `inference` (formerly `optimize_for_inference`): in FP16, in batches, and compiled to a CUDA graph. It
does so with each of its JPEG decoders, and the faster counts. The contestants take turns. The result is one line of
JSON, with the median images per second of each, and the objects per photo that each side finds in the first batch.

An ONNX file in place of the engine runs both sides on the CPU, which only tries the script out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

_CONF = 0.25
_PEER_START_UP_BATCHES = 2
_PEER_DECODERS = ("gpu", "cpu")


class Peer:
    """The `rfdetr` package in a process of its own, which answers each request with a number."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def answer(self) -> float:
        """Wait for the next answer. The first comes unasked once the peer is ready: its objects per photo."""
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            raise ChildProcessError(f"rfdetr ended with status {self._process.wait()}")
        return float(line)

    def images_per_second(self, decoder: str) -> float:
        print(decoder, file=self._process.stdin, flush=True)
        return self.answer()


def main() -> None:
    args = _arguments()
    if args.peer_device:
        answers = sys.stdout
        with redirect_stdout(sys.stderr):  # the package logs to standard output
            _serve_as_peer(args, answers)
        return
    with tempfile.TemporaryDirectory() as work:
        figures = _compare(args, Path(work))
    print(json.dumps({name: round(figure, 2) for name, figure in figures.items()}))
    if "times_rfdetr" not in figures:
        sys.exit(1)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="our engine")
    parser.add_argument("checkpoint", type=Path, help="the same weights, for the rfdetr package")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--files", type=int, default=8192, help="repeat the photos to this many files")
    parser.add_argument("--seconds", type=float, default=0.8, help="the length of a turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-batch", type=int, default=32)
    parser.add_argument("--peer-backend", choices=["cudagraph", "inductor", "torchscript"], help="how rfdetr compiles")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has rfdetr 1.13 or later")
    parser.add_argument("--peer-path", help="the peer's PYTHONPATH, in place of this process's")
    parser.add_argument("--peer-device", help=argparse.SUPPRESS)  # makes this process the peer
    args = parser.parse_args()
    if not args.checkpoint.is_file():  # rfdetr would try to download it
        parser.error(f"{args.checkpoint} is no file")
    if args.files % args.peer_batch or args.files <= _PEER_START_UP_BATCHES * args.peer_batch:
        parser.error(f"--files must be a multiple of --peer-batch, and over {_PEER_START_UP_BATCHES} times as many")
    return args


def _compare(args: argparse.Namespace, work: Path) -> dict[str, float]:
    """All figures, or only ours if the peer does not start."""
    # Imported here, since the peer's interpreter need not have what our package depends on.
    from pipeline import Detections
    from pipeline.models.files import ENGINE_SUFFIXES
    from scripts.benchmarks import our_side
    from scripts.benchmarks.folders import Folders, files
    from scripts.benchmarks.turns import Turn, race, rate

    on_gpu = args.model.suffix.lower() in ENGINE_SUFFIXES
    folder = Folders(args.photos, work).get("coco", args.files)
    with _started_peer(args, folder, on_gpu) as peer, our_side.warm_detector(args.model, conf=_CONF) as detector:
        first_batch = detector.stream(files(folder)[: args.peer_batch])
        objects = sum(len(found) for found in first_batch if isinstance(found, Detections))
        figures = {"objects_per_photo": objects / args.peer_batch}
        fill = our_side.FILL if on_gpu else 0
        contestants: dict[str, Turn] = {"stream": lambda: rate(detector.stream(folder), args.seconds, skip=fill)}
        if on_gpu:
            contestants["engine"] = our_side.engine_alone(args.model, folder, args.seconds)
        peer_turns = {f"rfdetr_{name}_decoder": partial(peer.images_per_second, name) for name in _PEER_DECODERS}
        try:
            figures["rfdetr_objects_per_photo"] = peer.answer()
        except ChildProcessError as error:
            print(error, file=sys.stderr)
            peer_turns = {}
        figures |= race(args.rounds, contestants | peer_turns)

    if on_gpu:
        figures["share_of_engine"] = figures["stream"] / figures["engine"]
    if peer_turns:
        figures["times_rfdetr"] = figures["stream"] / max(figures[name] for name in peer_turns)
    return figures


@contextmanager
def _started_peer(args: argparse.Namespace, folder: Path, on_gpu: bool) -> Iterator[Peer]:
    """Start the peer, which gets ready while our side does."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONWARNINGS": "ignore"}  # tracing warns at length
    if args.peer_path is not None:
        environment["PYTHONPATH"] = args.peer_path
    command = [args.peer_python, "-m", "scripts.benchmarks.detr", *sys.argv[1:]]
    command += ["--photos", str(folder), "--peer-device", "cuda" if on_gpu else "cpu"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        try:
            yield Peer(process)
        finally:
            process.kill()


def _serve_as_peer(args: argparse.Namespace, answers: IO[str]) -> None:
    """Get ready, and then time a turn for each decoder that standard input names."""
    from rfdetr import RFDETRNano

    model = RFDETRNano(pretrain_weights=str(args.checkpoint.resolve()), device=args.peer_device)
    dtype = "float16" if args.peer_device == "cuda" else "float32"
    predictor = model.inference(batch_size=args.peer_batch, dtype=dtype, compile_backend=args.peer_backend)

    def stream(decoder: str) -> Any:
        keeps_pixels = decoder == "cpu"  # the package decodes on the GPU unless it is to hand the pixels back
        return closing(predictor.predict(str(args.photos), _CONF, include_source_image=keeps_pixels, stream=True))

    with stream("gpu") as results:
        objects = sum(map(len, islice(results, args.peer_batch)))
    print(objects / args.peer_batch, file=answers, flush=True)
    for line in sys.stdin:
        with stream(line.strip()) as results:
            print(_peer_rate(results, args.peer_batch, args.seconds), file=answers, flush=True)


def _peer_rate(results: Iterator[Any], batch: int, seconds: float) -> float:
    """Take results in whole batches, after start-up, until they or the time run out."""
    list(islice(results, _PEER_START_UP_BATCHES * batch))
    count = 0
    start = time.perf_counter()
    while time.perf_counter() - start < seconds and (taken := list(islice(results, batch))):
        count += len(taken)
    return count / (time.perf_counter() - start)


if __name__ == "__main__":
    main()
