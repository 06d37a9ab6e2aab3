"""The measurements. Each public method returns one section of the report: rates per second, unless a name says more."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pipeline import Detector
from pipeline.bench.timing import Spread
from pipeline.outputs.records import record
from scripts.benchmarks import our_side, peers
from scripts.benchmarks.folders import Folders, files, first_arrays
from scripts.benchmarks.models import PEER_THRESHOLDS, Models
from scripts.benchmarks.our_side import FILL, warm_detector
from scripts.benchmarks.processes import StartUp, new_process, run_python, time_start_up, watch_memory
from scripts.benchmarks.turns import TO_THE_END, Turn, race

Section = dict[str, Any]

FOLDER_FILES = 10_000
LONG_FOLDER_FILES = 100_000
_DEFAULT_MODEL = "yolov8n.fp16"
_LEAST_AGREEMENT = 0.85


@dataclass(frozen=True)
class Sections:
    models: Models
    folders: Folders
    peer_process: peers.PeerProcess
    labels: Path | None
    clip: Path | None
    rounds: int
    seconds: float  # after which a contestant's turn ends, if the folder has not

    def ours(self) -> Section:
        """Our side alone, which needs no peer's engine. `detect` runs once, on 100,000 JPEGs, to standard output."""
        model = self.models.engine(_DEFAULT_MODEL)
        detect = our_side.run_detect(model, self.folders.get("coco", LONG_FOLDER_FILES), self._records)
        with warm_detector(model) as detector, our_side.decoder_alone(model, self._coco, self.seconds / 2) as decoder:
            contestants: dict[str, Turn] = {
                "stream": self._stream_turn(detector, files(self._coco)),
                "engine_alone": our_side.engine_alone(model, self._coco, self.seconds / 2),
                "decoder_alone": decoder,
            }
            rates = race(self.rounds, contestants)
            latency = Spread.of(our_side.latencies_ms(detector, self._coco, self.seconds))
        return {"detect": detect._asdict(), **rates, "one_array_ms": asdict(latency), "backend": detector.backend}

    def callers(self) -> Section:
        """The same JPEGs, as bytes in memory, through each way of calling a detector. No records are written."""
        jpegs = [Path(path).read_bytes() for path in files(self._coco)[:500]]
        many_jpegs = jpegs * 1000
        with warm_detector(self.models.engine(_DEFAULT_MODEL)) as detector:
            call = partial(our_side.call_from_threads, detector, jpegs, seconds=self.seconds)
            stream = partial(our_side.stream_results, detector, seconds=self.seconds)
            contestants: dict[str, Turn] = {
                "threads_1": partial(call, threads=1),
                "threads_16": partial(call, threads=16),
                "threads_64": partial(call, threads=64),
                "submit": partial(our_side.submit_from_one_thread, detector, jpegs, self.seconds),
                "stream_list": partial(stream, many_jpegs),
                "stream_generator": lambda: stream(jpeg for jpeg in cycle(jpegs)),
            }
            for threads in (1, 16, 64):
                call(threads=threads)  # gives the smaller batch sizes their CUDA graphs
            rates = race(self.rounds, contestants)
        return {**rates, "threads_64_over_stream_list": rates["threads_64"] / rates["stream_list"]}

    def folder(self) -> Section:
        """10,000 JPEGs to JSON Lines."""
        model, plain, *theirs = self.models.engines(_DEFAULT_MODEL, "yolov8n.plain", "yolov8n.peer", "yolov8n.peer1")
        with warm_detector(model) as detector, our_side.decoder_alone(model, self._coco, self.seconds / 2) as decoder:
            agreement = self._agreement(detector, theirs[0], plain)
            by_engine = {engine: self._ultralytics(engine, self._coco, self.seconds) for engine in theirs}
            their_best = max(theirs, key=lambda engine: by_engine[engine])
            contestants: dict[str, Turn] = {
                "cli": partial(self._detect_to_file, model, self._coco),
                "api": self._stream_turn(detector, files(self._coco)),
                "ultralytics": partial(self._ultralytics, their_best, self._coco, 2 * self.seconds),
                "expert": partial(self.peer_process.call, peers.expert_rate, plain, self._coco, self._records),
                "engine_alone": our_side.engine_alone(model, self._coco, self.seconds / 2),
                "decoder_alone": decoder,
            }
            rates = race(self.rounds, contestants)
        by_name = {engine.stem: rate for engine, rate in by_engine.items()}
        return {**rates, "agreement": agreement, "ultralytics_by_engine": by_name}

    def engines(self) -> Section:
        """Engines alone at batch 32. NMS is included, unless the tail is the runtime one."""
        names = ["yolov8n.plain", _DEFAULT_MODEL, "yolov8n.int8", "yolov8s.runtime", "yolov8s.int8-runtime"]
        engines = self.models.engines(*names)
        contestants = {engine.stem: our_side.engine_alone(engine, self._coco, self.seconds / 4) for engine in engines}
        return race(self.rounds, contestants)

    def focus(self) -> Section:
        """The shares of its time that an INT8 engine of YOLOv5 with Focus spends on moving data."""
        engine = self.models.engine("yolov5s-focus.int8")
        report = json.loads(run_python("-m", "pipeline", "bench", "--model", engine, "--layers", "--json").stdout)
        return {name: report[name] for name in ("images_per_second", "overhead_share")}

    def accuracy(self) -> Section:
        """mAP50-95 at conf 0.001, and the number of detections above 0.25."""
        if self.labels is None:
            raise RuntimeError("this section needs --labels")
        names = ["yolov8n.runtime", "yolov8n.int8-runtime", "yolov8s.runtime", "yolov8s.int8-runtime"]
        outs = [self.folders.work / f"{name}.json" for name in names]
        flags = ["--model", *self.models.engines(*names), "--data", self.labels, "--images", self.folders.photos]
        report = json.loads(run_python("-m", "pipeline", "eval", *flags, "--json", "--out", *outs).stdout)
        section = {}
        for name, scores, out in zip(names, report["models"], outs, strict=True):
            count = sum(detection["score"] > 0.25 for detection in json.loads(out.read_bytes()))
            section[name] = {"map_points": 100 * scores["map50_95"], "count": count}
        return section

    def latency(self) -> Section:
        """One array in, boxes on the host."""
        names = [_DEFAULT_MODEL, "yolov8n.runtime", "yolov8n.single", "yolov8n.peer1"]
        default_engine, runtime_engine, single_engine, theirs = self.models.engines(*names)
        times: dict[str, list[float]] = defaultdict(list)
        with (
            Detector(default_engine) as default,
            Detector(runtime_engine) as runtime,
            Detector(single_engine) as single,
        ):
            detectors = {"ours_ms": default, "runtime_tail_ms": runtime, "batch_1_engine_ms": single}
            for _ in range(self.rounds):
                for name, detector in detectors.items():
                    times[name] += our_side.latencies_ms(detector, self._coco, self.seconds / 2)
                times["ultralytics_ms"] += self.peer_process.call(
                    peers.ultralytics_latencies_ms, theirs, self._coco, self.seconds / 2
                )
        return {name: asdict(Spread.of(values)) for name, values in times.items()}

    def startup(self) -> Section:
        """From the start of a process to its first output, and to its end, for one image."""
        model, theirs = self.models.engines(_DEFAULT_MODEL, "yolov8n.peer1")
        photo = files(self._coco)[0]
        detect = partial(time_start_up, "-m", "pipeline", "detect", photo, "--model", model)
        contestants: dict[str, Turn] = {
            "help": partial(time_start_up, "-m", "pipeline", "--help"),
            "ours": detect,
            "ours with --decoder cpu": partial(detect, "--decoder", "cpu"),
            "ultralytics": partial(time_start_up, "-c", peers.ULTRALYTICS_ON_ONE_PHOTO, theirs, photo),
        }
        return {name: StartUp(*medians)._asdict() for name, medians in race(self.rounds, contestants).items()}

    def cpu(self) -> Section:
        """ONNX Runtime on all cores."""
        theirs = self.models.onnx("yolov8n.peer1")
        paths = files(self._coco)
        with Detector(self.models.onnx(_DEFAULT_MODEL)) as detector:
            list(detector.stream(paths[:32]))
            contestants: dict[str, Turn] = {
                "api": self._stream_turn(detector, paths, 2 * self.seconds),
                "ultralytics": partial(self._ultralytics, theirs, self._coco, 2 * self.seconds),
            }
            return race(self.rounds, contestants)

    def memory(self) -> Section:
        """One run over 100,000 files, of which 1% are bad: MiB in use after 10,000 records, and near the end."""
        return self._watch_detect(self.folders.get("faulty", LONG_FOLDER_FILES), after_records=(10_000, 99_000))

    def inputs(self) -> Section:
        """Other sizes and formats."""
        forms = ("1080p", "12mp", "thumbnail", "png", "progressive", "mixed")
        return self._on_folders(_DEFAULT_MODEL, "yolov8n.peer", forms)

    def options(self) -> Section:
        """Other models and options."""
        from pipeline.gpu import nvjpeg

        two_sizes = ("coco", "1080p")
        with patch.object(nvjpeg, "HARDWARE", nvjpeg.CUDA):  # as on a GPU without the hardware decoder
            cuda_decoder = self._on_folders(_DEFAULT_MODEL, forms=two_sizes, decoder="gpu")
        max_det = PEER_THRESHOLDS.max_det
        return {
            "cuda decoder": cuda_decoder,
            "cpu decoder": self._on_folders(_DEFAULT_MODEL, forms=two_sizes, decoder="cpu"),
            "conf 0.001": self._on_folders("yolov8n.runtime", "yolov8n.peer", conf=0.001, max_det=max_det),
            "batch 1": self._on_folders(_DEFAULT_MODEL, "yolov8n.peer1", batch=1),
            "batch 8": self._on_folders(_DEFAULT_MODEL, batch=8),
            "plugin tail": self._on_folders(_DEFAULT_MODEL),
            "runtime tail": self._on_folders("yolov8n.runtime"),
            "int8": self._on_folders("yolov8n.int8"),
            "yolov8s": self._on_folders("yolov8s.runtime", "yolov8s.peer"),
            "aspect": self._on_folders("yolov8n.aspect", forms=two_sizes),
        }

    def tasks(self) -> Section:
        """Masks and keypoints, in turns like those of `folder`."""
        section = {}
        for checkpoint in ("yolov8n-seg", "yolo11n-pose"):
            model, theirs = self.models.engines(f"{checkpoint}.fp16", f"{checkpoint}.peer")
            with warm_detector(model) as detector:
                contestants: dict[str, Turn] = {
                    "ours": self._stream_turn(detector, files(self._coco)),
                    "ultralytics": partial(self._ultralytics, theirs, self._coco, 2 * self.seconds),
                }
                section[checkpoint] = race(self.rounds, contestants)
        return section

    def extras(self) -> Section:
        """Arrays in place of files, and drawing."""
        model, theirs = self.models.engines(_DEFAULT_MODEL, "yolov8n.peer")
        work = self.folders.work
        with warm_detector(model) as detector:
            arrays = first_arrays(self._coco) * 1000
            on_host = our_side.stream_to_records(detector, arrays, self._records, self.seconds, FILL)
        with new_process() as process:
            on_gpu = process.submit(our_side.stream_gpu_arrays, model, self._coco, self._records, self.seconds).result()
        draw = {
            "ours": self._detect_to_file(model, self.folders.get("coco", 3200), "--draw", work / "drawn"),
            "ultralytics": self._ultralytics(theirs, self._coco, self.seconds, save=True, project=work / "theirs"),
        }
        return {"host arrays": {"ours": on_host}, "GPU arrays": {"ours": on_gpu}, "draw": draw}

    def video(self) -> Section:
        """One clip, and eight at once."""
        from scripts.benchmarks.video import loop, nvdec_alone

        clip = self.folders.work / "clip.mp4"
        loop(self._given_clip, 8, clip)
        model, theirs = self.models.engines(_DEFAULT_MODEL, "yolov8n.peer")
        with warm_detector(model) as detector:
            list(islice(detector.stream([clip]), 64))
            contestants: dict[str, Turn] = {
                "one": self._stream_turn(detector, [clip]),
                "one_decoder_alone": partial(nvdec_alone, clip, copies=1),
                "one_ultralytics": partial(self._ultralytics, theirs, clip, self.seconds),
                "eight": self._stream_turn(detector, [clip] * 8),
                "eight_decoders_alone": partial(nvdec_alone, clip, copies=8),
            }
            return race(1, contestants)

    def hour(self) -> Section:
        """MiB in use early and late in an hour of the clip."""
        from scripts.benchmarks.video import loop, loops_in_an_hour

        long_clip = self.folders.work / "hour.mp4"
        frames = loop(self._given_clip, loops_in_an_hour(self._given_clip), long_clip)
        return self._watch_detect(long_clip, after_records=(frames // 10, frames - 500))

    @property
    def _coco(self) -> Path:
        return self.folders.get("coco", FOLDER_FILES)

    @property
    def _records(self) -> Path:
        return self.folders.work / "records.jsonl"

    @property
    def _given_clip(self) -> Path:
        if self.clip is None:
            raise RuntimeError("this section needs --clip")
        return self.clip

    def _stream_turn(self, detector: Detector, inputs: Sequence[Any], seconds: float = TO_THE_END) -> Turn:
        return partial(our_side.stream_to_records, detector, inputs, self._records, seconds)

    def _detect_to_file(self, model: Path, source: Path, *flags: object) -> float:
        out = self.folders.work / "detect.jsonl"  # nothing else may write here, or `detect` would refuse to replace it
        return our_side.run_detect(model, source, self._records, "--out", out, *flags).images_per_second

    def _ultralytics(self, model: Path, source: Path, seconds: float, **overrides: Any) -> float:
        return self.peer_process.call(peers.ultralytics_rate, model, source, seconds, **overrides)

    def _agreement(self, detector: Detector, theirs: Path, plain: Path) -> dict[str, float]:
        """How far each peer finds what we find. Raises if one is too far off for its rate to mean anything."""
        sample = self.folders.get("coco", 384)
        found = [record(result) for result in detector.stream(files(sample))]
        peer_records = {
            "Ultralytics": self.peer_process.call(peers.ultralytics_records, theirs, sample),
            "expert": self.peer_process.call(peers.expert_records, plain, sample),
        }
        shares = {name: peers.agreement(found, records) for name, records in peer_records.items()}
        if min(shares.values()) < _LEAST_AGREEMENT:
            raise RuntimeError(f"the contestants do not find the same objects: {shares}")
        return shares

    def _on_folders(
        self, name: str, peer_name: str | None = None, forms: Sequence[str] = ("coco",), **options: Any
    ) -> Section:
        """One short turn on a folder of each form, for our model and for the peer's. Both get the `options`."""
        section = {}
        with warm_detector(self.models.engine(name), **options) as detector:
            for form in forms:
                folder = self.folders.get(form, FOLDER_FILES)
                rates = {"ours": our_side.stream_to_records(detector, files(folder), self._records, self.seconds, FILL)}
                if peer_name:
                    theirs = self.models.engine(peer_name)
                    rates["ultralytics"] = self._ultralytics(theirs, folder, self.seconds / 2, **options)
                section[form] = rates
        return section

    def _watch_detect(self, source: Path, after_records: Sequence[int]) -> Section:
        model = self.models.engine(_DEFAULT_MODEL)
        return watch_memory("-m", "pipeline", "detect", source, "--model", model, after_records=after_records)
