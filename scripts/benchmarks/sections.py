"""The measurements. Each method returns one section of the report: rates per second, unless a name says otherwise."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pipeline import Detector
from pipeline.bench.timing import Spread, milliseconds, repeat
from pipeline.images import decode
from pipeline.outputs.records import record
from scripts.benchmarks import contestants as c
from scripts.benchmarks.folders import Folders
from scripts.benchmarks.models import Models, run

Section = dict[str, Any]
_FILL = 256  # results that fill the pipeline, which a short turn would otherwise mostly measure
_PEER_START = """import sys
from ultralytics import YOLO
print({"boxes": YOLO(sys.argv[1], task="detect")(sys.argv[2], verbose=False)[0].boxes.data.tolist()}, flush=True)"""


@dataclass(frozen=True)
class Sections:
    models: Models
    folders: Folders
    labels: Path | None
    clip: Path | None
    rounds: int
    seconds: float  # after which a contestant's turn ends, if the folder has not

    @property
    def _out(self) -> Path:
        return self.folders.work / "results.jsonl"

    @property
    def _coco(self) -> Path:
        return self.folders.get("coco", 10_000)

    def folder(self) -> Section:
        """10,000 JPEGs to JSON Lines."""
        from scripts.benchmarks.expert import Expert

        ours, plain, *peers = self.models.engines(*(f"yolov8n.{k}" for k in ("fp16", "plain", "peer", "peer1")))
        expert, paths, sample = Expert(plain), c.files(self._coco), self.folders.get("coco", 384)
        with Detector(ours) as detector:
            detector.warm_up()
            found = list(map(record, detector.stream(c.files(sample))))
            same = {"Ultralytics": c.ultralytics_records(peers[0], sample), "expert": expert.stream(c.files(sample))}
            agreement = {name: c.agreement(found, list(records)) for name, records in same.items()}
            if min(agreement.values()) < 0.85:
                raise RuntimeError(f"the contestants do not find the same objects: {agreement}")
            by_batch = {peer: c.through_ultralytics(peer, self._coco, self.seconds) for peer in peers}
            best = max(peers, key=by_batch.__getitem__)
            rates = c.race(
                self.rounds,
                cli=partial(c.through_cli, ours, self._coco, self._out),
                api=partial(c.through_api, detector, paths, self._out, 60),
                ultralytics=partial(c.through_ultralytics, best, self._coco, 2 * self.seconds),
                expert=lambda: c.rate(c.written(expert.stream(paths), self._out), 60),
                engine_alone=c.engine_alone(ours, self._coco, self.seconds / 2),
                decoder_alone=partial(c.decoder_alone, ours, self._coco, self.seconds / 2),
            )
        return {**rates, "agreement": agreement, "ultralytics_by_engine": {p.stem: r for p, r in by_batch.items()}}

    def engines(self) -> Section:
        """Engines alone at batch 32. NMS is included, unless the tail is the runtime one."""
        names = ["yolov8n.plain", "yolov8n.fp16", "yolov8n.int8", "yolov8s.runtime", "yolov8s.int8-runtime"]
        rigs = [c.engine_alone(path, self._coco, self.seconds / 4) for path in self.models.engines(*names)]
        return c.race(self.rounds, **dict(zip(names, rigs, strict=True)))

    def focus(self) -> Section:
        """The shares of its time that an INT8 engine of YOLOv5 with Focus spends on moving data."""
        engine = self.models.engine("yolov5s-focus.int8")
        report = json.loads(run("-m", "pipeline", "bench", "--model", engine, "--layers", "--json").stdout)
        return {name: report[name] for name in ("images_per_second", "overhead_share")}

    def accuracy(self) -> Section:
        """mAP50-95 at conf 0.001, and the number of detections above 0.25."""
        names = [f"yolov8{size}.{kind}" for size in "ns" for kind in ("runtime", "int8-runtime")]
        outs = [self.folders.work / f"{name}.json" for name in names]
        words = ["--model", *self.models.engines(*names), "--data", self.labels, "--images", self.folders.photos]
        scored = json.loads(run("-m", "pipeline", "eval", *words, "--json", "--out", *outs).stdout)["models"]
        return {
            name: {
                "map_points": 100 * one["map50_95"],
                "count": sum(d["score"] > 0.25 for d in json.loads(out.read_bytes())),
            }
            for name, one, out in zip(names, scored, outs, strict=True)
        }

    def latency(self) -> Section:
        """One array in, boxes on the host."""
        *ours, peer = self.models.engines(*(f"yolov8n.{kind}" for kind in ("fp16", "runtime", "single", "peer1")))
        arrays = cycle([decode.decode(decode.read(path)) for path in c.files(self._coco)[:64]])
        with Detector(ours[0]) as plugin, Detector(ours[1]) as kernel, Detector(ours[2]) as single:
            calls: dict[str, Callable[[], object]] = {
                "ours_ms": lambda: plugin(next(arrays)),
                "runtime_tail_ms": lambda: kernel(next(arrays)),
                "batch_1_engine_ms": lambda: single(next(arrays)),
                "ultralytics_ms": lambda: [r.boxes.data.cpu() for r in c.ultralytics(peer)(next(arrays))],
            }
            times: dict[str, list[float]] = {name: [] for name in calls}
            for name in list(calls) * self.rounds:
                times[name] += repeat(partial(milliseconds, calls[name]), self.seconds / 2)
        return {name: asdict(Spread.of(values)) for name, values in times.items()}

    def startup(self) -> Section:
        """From the start of a process to its first output, and to its end, for one image."""
        (ours, peer), photo = self.models.engines("yolov8n.fp16", "yolov8n.peer1"), c.files(self._coco)[0]
        programs: dict[str, list[object]] = {
            "help": ["-m", "pipeline", "--help"],
            "ours": ["-m", "pipeline", "detect", photo, "--model", ours],
            "ours with --decoder cpu": ["-m", "pipeline", "detect", photo, "--model", ours, "--decoder", "cpu"],
            "ultralytics": ["-c", _PEER_START, peer, photo],
        }
        medians = c.race(self.rounds, **{name: partial(c.process_ms, words) for name, words in programs.items()})
        return {name: {"first_result_ms": first, "whole_ms": whole} for name, (first, whole) in medians.items()}

    def cpu(self) -> Section:
        """ONNX Runtime on all cores."""
        ours, peer, folder = self.models.onnx("yolov8n.fp16"), self.models.onnx("yolov8n.peer1"), self._coco
        with Detector(ours) as detector:
            list(detector.stream(c.files(folder)[:32]))
            return c.race(
                self.rounds,
                api=partial(c.through_api, detector, c.files(folder), self._out, 2 * self.seconds),
                ultralytics=partial(c.through_ultralytics, peer, folder, 2 * self.seconds),
            )

    def memory(self) -> Section:
        """One run over 100,000 files, of which 1% are bad: MiB in use after 10,000 records, and near the end."""
        folder = self.folders.get("faulty", 100_000)
        return self._watch(folder, (10_000, 99_000))

    def inputs(self) -> Section:
        """Other sizes and formats."""
        forms = ("1080p", "12mp", "thumbnail", "png", "progressive", "mixed")
        return self._on_folders("yolov8n.fp16", "yolov8n.peer", forms)

    def options(self) -> Section:
        """Other models and options."""
        from pipeline.gpu import nvjpeg

        both, on = ("coco", "1080p"), self._on_folders
        with patch.object(nvjpeg, "HARDWARE", nvjpeg.CUDA):  # as on a GPU without the hardware decoder
            cuda = on("yolov8n.fp16", None, both, decoder="gpu")
        return {
            "cuda decoder": cuda,
            "cpu decoder": on("yolov8n.fp16", None, both, decoder="cpu"),
            "conf 0.001": on("yolov8n.runtime", "yolov8n.peer", conf=0.001, max_det=300),
            "batch 1": on("yolov8n.fp16", "yolov8n.peer1", batch=1),
            "batch 8": on("yolov8n.fp16", None, batch=8),
            "plugin tail": on("yolov8n.fp16", None),
            "runtime tail": on("yolov8n.runtime", None),
            "int8": on("yolov8n.int8", None),
            "yolov8s": on("yolov8s.runtime", "yolov8s.peer"),
            "aspect": on("yolov8n.aspect", None, both),
        }

    def tasks(self) -> Section:
        """Masks and keypoints, in turns like those of `folder`."""
        rates, paths = {}, c.files(self._coco)
        for name in ("yolov8n-seg", "yolo11n-pose"):
            ours, peer = self.models.engines(f"{name}.fp16", f"{name}.peer")
            with Detector(ours) as detector:
                detector.warm_up()
                rates[name] = c.race(
                    self.rounds,
                    ours=partial(c.through_api, detector, paths, self._out, 60),
                    ultralytics=partial(c.through_ultralytics, peer, self._coco, 2 * self.seconds),
                )
        return rates

    def extras(self) -> Section:
        """Arrays in place of files, and drawing."""
        import torch

        ours, peer = self.models.engines("yolov8n.fp16", "yolov8n.peer")
        arrays = [decode.decode(decode.read(path)) for path in c.files(self._coco)[:64]]
        rates, work = {}, self.folders.work
        with Detector(ours) as detector:
            forms: dict[str, list[Any]] = {
                "host arrays": arrays,
                "GPU arrays": [torch.from_numpy(a).cuda() for a in arrays],
            }
            for name, images in forms.items():
                detector.warm_up()
                rates[name] = {"ours": c.through_api(detector, images * 1000, self._out, self.seconds, _FILL)}
        rates["draw"] = {
            "ours": c.through_cli(ours, self.folders.get("coco", 3200), self._out, "--draw", work / "drawn"),
            "ultralytics": c.through_ultralytics(peer, self._coco, self.seconds, save=True, project=work / "theirs"),
        }
        return rates

    def video(self) -> Section:
        """One clip, and eight at once."""
        from scripts.benchmarks.video import decoder_alone, loop

        assert self.clip, "this section needs --clip"
        ours, peer = self.models.engines("yolov8n.fp16", "yolov8n.peer")
        clip = loop(self.clip, 8, self.folders.work / "clip.mp4")
        with Detector(ours) as detector:
            detector.warm_up()
            list(islice(detector.stream([clip]), 64))
            return c.race(
                1,
                one=partial(c.through_api, detector, [clip], self._out, 60),
                one_decoder_alone=partial(decoder_alone, [clip]),
                one_ultralytics=partial(c.through_ultralytics, peer, clip, self.seconds),
                eight=partial(c.through_api, detector, [clip] * 8, self._out, 60),
                eight_decoders_alone=partial(decoder_alone, [clip] * 8),
            )

    def hour(self) -> Section:
        """MiB in use early and late in an hour of the clip."""
        import av

        from scripts.benchmarks.video import loop

        assert self.clip, "this section needs --clip"
        with av.open(str(self.clip)) as container:
            times, frames = -(-3600 * av.time_base // (container.duration or 1)), container.streams.video[0].frames
        return self._watch(
            loop(self.clip, times, self.folders.work / "hour.mp4"), (frames * times // 10, frames * times - 500)
        )

    def _on_folders(self, ours: str, peer: str | None, forms: tuple[str, ...] = ("coco",), **options: Any) -> Section:
        rates: Section = {}
        with Detector(self.models.engine(ours), **options) as detector:
            detector.warm_up()
            for form in forms:
                folder = self.folders.get(form, 10_000)
                rates[form] = {"ours": c.through_api(detector, c.files(folder), self._out, self.seconds, _FILL)}
                if peer:
                    theirs = self.models.engine(peer)
                    rates[form]["ultralytics"] = c.through_ultralytics(theirs, folder, self.seconds / 2, **options)
        return rates

    def _watch(self, source: Path, marks: tuple[int, ...]) -> Section:
        import psutil
        import pynvml

        pynvml.nvmlInit()
        gpu, levels, count = pynvml.nvmlDeviceGetHandleByIndex(0), {}, 0
        words = [sys.executable, "-m", "pipeline", "detect", source, "--model", self.models.engine("yolov8n.fp16")]
        with subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
            assert job.stdout
            for count, _ in enumerate(job.stdout, 1):
                if count in marks:
                    used = {p.pid: p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)}
                    host = psutil.Process(job.pid).memory_info().rss
                    levels[f"after {count}"] = {"host_mib": host >> 20, "gpu_mib": used.get(job.pid, -1) >> 20}
        return {**levels, "records": count, "exit": job.returncode}
