"""The measurements of tiles.py. Both sides get tiles of 640 pixels, the same overlap and the same thresholds."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from pipeline import Detector
from pipeline.backends import describe, open_backend
from pipeline.backends.base import BackendOptions
from pipeline.backends.inputs import load_pixels
from pipeline.bench.timing import milliseconds, repeat
from pipeline.geometry import letterbox
from pipeline.results import BatchResult, Detections, ImageRows
from pipeline.spec import Canvas
from pipeline.tiling.grid import DEFAULT_OVERLAP, Grid, Tiling, lay_grid
from pipeline.tiling.merge import merge_views
from pipeline.tiling.views import cut
from scripts.benchmarks import mosaics
from scripts.benchmarks.folders import files
from scripts.benchmarks.processes import new_process

Figures = dict[str, Any]

TILE = 640
CONF = 0.25
IOU = 0.65
MAX_DET = 300  # in a tile; Ultralytics' default
_TILING = Tiling(Canvas(TILE, TILE), TILE, DEFAULT_OVERLAP)
_LARGE = (6000, 4000)
_LARGE_GRID = lay_grid(_TILING, *_LARGE)
_DISTINCT_JPEGS = 3
_HUGE = (20_000, 12_500)
_SCORED = (3200, 2400)
_SCORED_HALF = 1  # the merging was tuned on the other
_SCORED_CONFS = (0.001, CONF)
_PEER_BATCHES = (1, 8, 16, 32)


@dataclass(frozen=True)
class Setup:
    data: Path
    work: Path  # shared by the parts
    file_count: int
    engine: Any  # each model is a Path, or None where no chosen part needs it
    peer_engine: Any
    onnx: Any
    peer_onnx: Any

    def jpegs(self) -> Path:
        """A folder of 24-megapixel mosaics, repeated through hard links."""
        folder = self.work / "jpegs"
        if not folder.exists():
            draft = self.work / f"jpegs-{os.getpid()}"
            draft.mkdir()
            layouts = list(mosaics.arrange(mosaics.read_half(self.data, 0)["images"], _LARGE, TILE))[:_DISTINCT_JPEGS]
            paths = [draft / f"{number:06}.jpg" for number in range(max(self.file_count, len(layouts)))]
            with ThreadPoolExecutor() as threads:
                list(threads.map(partial(self.write_jpeg, _LARGE), layouts, paths))
            for number in range(len(layouts), len(paths)):
                os.link(paths[number % len(layouts)], paths[number])
            draft.rename(folder)
        return folder

    def write_jpeg(self, size: tuple[int, int], placed: list[mosaics.Photo], path: Path) -> None:
        cv2.imwrite(str(path), mosaics.paint(placed, self.data / "images", size), (cv2.IMWRITE_JPEG_QUALITY, 90))

    def labelled_mosaics(self) -> Path:
        """The COCO file of the mosaics that are scored."""
        folder = self.work / "scored"
        if not folder.exists():
            mosaics.make_mosaics(
                mosaics.read_half(self.data, _SCORED_HALF), self.data / "images", folder, _SCORED, TILE
            )
        return folder / "instances.json"


class Sahi:
    """SAHI on an engine or an ONNX file of Ultralytics'."""

    def __init__(self, model: Path, conf: float) -> None:
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
        from sahi import AutoDetectionModel

        device = "cpu" if model.suffix == ".onnx" else "cuda:0"
        self._model = AutoDetectionModel.from_pretrained(
            "ultralytics", str(model), confidence_threshold=conf, device=device, image_size=TILE, task="detect"
        )
        self._model.model.overrides.update(iou=IOU, max_det=MAX_DET, rect=False)

    def __call__(self, image: str | np.ndarray, **options: Any) -> Any:
        from sahi.predict import get_sliced_prediction

        return get_sliced_prediction(
            image, self._model, TILE, TILE, DEFAULT_OVERLAP, DEFAULT_OVERLAP, verbose=0, **options
        )

    def warm_up(self, batch: int) -> None:
        self._model.perform_batch_inference([np.zeros((TILE, TILE, 3), np.uint8)] * batch)

    def detections(self, path: str, **options: Any) -> Detections:
        result = self(path, **options)
        objects = sorted(result.object_prediction_list, key=lambda found: -found.score.value)
        return Detections(
            np.array([found.bbox.to_xyxy() for found in objects], np.float32).reshape(-1, 4),
            np.array([found.score.value for found in objects], np.float32),
            np.array([found.category.id for found in objects], np.int32),
            tuple(self._model.category_names),
            result.image_width,
            result.image_height,
        )


def engine_alone(setup: Setup) -> Figures:
    """The rate of our engine on tiles, with nothing before or after it."""
    from pipeline.backends.tensorrt.engine import open_gpu
    from pipeline.bench.engine import time_engine

    canvas = describe(setup.engine).canvas
    picture = load_pixels(files(setup.jpegs())[0], None)
    tiles = np.stack([letterbox(tile, canvas)[0] for tile in cut(picture, _LARGE_GRID.views[1:33])])
    timing = time_engine(setup.engine, open_gpu(0), batch=None, shapes={}, photos=tiles, seconds=1, layers=False)
    return {"backend": timing.backend, "shapes": timing.shapes, "tiles_per_second": round(timing.images_per_second)}


def through_api(setup: Setup) -> Figures:
    """`Detector.stream` on all files, from the first call to the last result, and the decoding of them alone."""
    paths = files(setup.jpegs())
    few = paths[: max(1, len(paths) // 4)]
    with Detector(setup.engine, tile=TILE, conf=CONF) as detector:
        detector.warm_up()
        _count_objects(detector.stream(few))
        start = time.perf_counter()
        objects = _count_objects(detector.stream(paths))
        seconds = time.perf_counter() - start
        one_picture_ms = min(milliseconds(partial(detector, paths[0])) for _ in range(3))

    backend: Any = open_backend(setup.engine, BackendOptions(tile=TILE))
    groups = [few[start : start + backend.group] for start in range(0, len(few), backend.group)]
    with ThreadPoolExecutor(backend.workers) as threads:
        for _ in range(2):  # the first round makes the buffers
            decoding_ms = milliseconds(lambda: list(threads.map(backend.decode_only, groups)))
    backend.close()
    return {
        "backend": detector.backend,
        **_rates(len(paths) / seconds),
        "decoding_alone": _rates(1000 * len(few) / decoding_ms),
        "one_picture_ms": round(one_picture_ms, 1),
        "objects_per_picture": round(objects / len(paths)),
        "megabytes_per_file": round(Path(paths[0]).stat().st_size / 1e6, 1),
    }


def through_cli(setup: Setup) -> Figures:
    """`detect --tile` writing JSON Lines, at the rate that it reports."""
    from scripts.benchmarks.our_side import run_detect

    records = setup.work / "records.jsonl"
    run = run_detect(setup.engine, setup.jpegs(), records, "--tile", TILE, "--conf", CONF)
    return {
        **_rates(run.images_per_second),
        "whole_process_seconds": round(run.whole_process_seconds, 2),
        "records": records.read_bytes().count(b"\n"),
    }


def sahi_on_gpu(setup: Setup) -> Figures:
    """SAHI on one picture at each batch size, and then on each distinct picture at the best."""
    paths = files(setup.jpegs())[:_DISTINCT_JPEGS]
    sahi = Sahi(setup.peer_engine, CONF)
    sahi(load_pixels(paths[0], None)[: 2 * TILE, : 2 * TILE])
    ms_by_batch = {}
    for batch in _PEER_BATCHES:
        sahi.warm_up(batch)
        ms_by_batch[batch] = round(milliseconds(partial(sahi, paths[0], batch_size=batch)))
    best = min(ms_by_batch, key=ms_by_batch.__getitem__)
    start = time.perf_counter()
    objects = sum(len(sahi(path, batch_size=best).object_prediction_list) for path in paths)
    return {
        **_rates(len(paths) / (time.perf_counter() - start)),
        "best_batch": best,
        "ms_by_batch": ms_by_batch,
        "objects_per_picture": round(objects / len(paths)),
    }


def accuracy(setup: Setup) -> Figures:
    """mAP of each photo by itself, and of the mosaics with and without tiles."""
    photos = setup.work / "photos.json"
    photos.write_text(json.dumps(mosaics.read_half(setup.data, _SCORED_HALF)))
    runs = {
        "each photo by itself": (photos, setup.data / "images", None),
        "mosaics without tiles": (setup.labelled_mosaics(), None, None),
        "mosaics with tiles": (setup.labelled_mosaics(), None, TILE),
    }
    figures = {}
    for conf in _SCORED_CONFS:
        for name, (labels, images, tile) in runs.items():
            with Detector(setup.onnx, conf=conf, iou=IOU, max_det=MAX_DET, tile=tile) as detector:
                figures[f"{name}, conf {conf}"] = _score(setup, labels, images, detector.stream)
    return figures


def sahi_accuracy(setup: Setup) -> Figures:
    """mAP of SAHI on the mosaics, with each of its usual ways to merge. At a low `conf` it takes NMS by itself."""
    by_nms = {"postprocess_type": "NMS", "postprocess_match_metric": "IOU"}
    runs = [(_SCORED_CONFS[0], "default", {}), (CONF, "default", {}), (CONF, "NMS", by_nms)]
    figures = {}
    for conf, name, options in runs:
        detect = partial(Sahi(setup.peer_onnx, conf).detections, **options)
        figures[f"{name}, conf {conf}"] = _score(setup, setup.labelled_mosaics(), None, partial(map, detect))
    return figures


def cpu_speed(setup: Setup) -> Figures:
    """Seconds for a 24-megapixel JPEG, on the clock and of all threads together. The two sides take turns."""
    paths = files(setup.jpegs())[:_DISTINCT_JPEGS]
    sahi = Sahi(setup.peer_onnx, CONF)
    sahi.warm_up(1)
    with Detector(setup.onnx, tile=TILE, conf=CONF) as detector:
        detector.warm_up()
        sides: dict[str, Callable[[str], Any]] = {"ours": detector, "sahi": sahi}
        spent = {name: np.zeros(2) for name in sides}
        for path in paths:
            for name, detect in sides.items():
                spent[name] -= (time.perf_counter(), time.process_time())
                detect(path)
                spent[name] += (time.perf_counter(), time.process_time())
    means = {name: (seconds / len(paths)).round(2).tolist() for name, seconds in spent.items()}
    return {name: {"seconds": clock, "cpu_seconds": cpu} for name, (clock, cpu) in means.items()}


def merging(setup: Setup) -> Figures:
    """Processor time to merge the boxes of a 24-megapixel mosaic, and those of many laid side by side."""
    picture = load_pixels(files(setup.jpegs())[0], None)
    with Detector(setup.onnx, conf=CONF) as detector:
        found: list[Any] = list(detector.stream(cut(picture, _LARGE_GRID.views)))
    figures = {}
    for copies in (1, 10, 55, 200):
        grid = _side_by_side(_LARGE_GRID, copies)
        views = found[:1] + found[1:] * copies
        stops = np.cumsum([len(view) for view in views]).tolist()
        rows = [ImageRows(stop - len(view), stop, 0, 0, False) for view, stop in zip(views, stops, strict=True)]
        batch = BatchResult(
            detector.names,
            list(rows),
            xyxy=np.concatenate([view.xyxy for view in views]),
            confidence=np.concatenate([view.confidence for view in views]),
            class_id=np.concatenate([view.class_id for view in views]),
        )
        merge = partial(merge_views, batch, rows, grid, agnostic=False)
        figures[f"ms for {stops[-1]} boxes"] = round(float(np.median(repeat(partial(_cpu_ms, merge), 0.5))), 2)
    return figures


def memory(setup: Setup) -> Figures:
    """The most memory that the process has held, after one 250-megapixel JPEG and after four more at once."""
    path = setup.work / "huge.jpg"
    placed = next(mosaics.arrange(mosaics.read_half(setup.data, 0)["images"], _HUGE, TILE))
    with new_process() as painter:
        painter.submit(setup.write_jpeg, _HUGE, placed, path).result()
    with Detector(setup.onnx, tile=TILE, conf=CONF) as detector:
        objects = len(detector(path))
    figures = {"objects": objects, "one_picture_mb": _peak_megabytes()}
    with Detector(setup.onnx, tile=4 * TILE, conf=CONF) as detector:  # fewer tiles, to save time
        _count_objects(detector.stream([path] * 4))
    return {**figures, "four_pictures_mb": _peak_megabytes()}


def _score(setup: Setup, labels: Path, images: Path | None, detect: Callable[[list[str]], Iterable[Any]]) -> Figures:
    """The figures of `eval`, for the detections of either side."""
    from pipeline.evaluation.categories import choose_categories, match_classes
    from pipeline.evaluation.operating import ConfRange
    from pipeline.evaluation.predictions import Prediction
    from pipeline.evaluation.reading import read_dataset
    from pipeline.evaluation.score import score

    dataset = read_dataset(labels, images)
    categories = choose_categories(dataset, None)
    category_of = match_classes(dataset, categories, describe(setup.onnx).names, setup.onnx, False)
    results = detect([str(sample.path) for sample in dataset.samples])
    predictions = [Prediction(*pair, category_of) for pair in zip(dataset.samples, results, strict=True)]
    boxes = score(dataset, dict.fromkeys(categories, ConfRange(0, CONF)), predictions, "boxes")
    return {"pictures": len(predictions), "mAP50-95": boxes.map50_95, "mAP50": boxes.map50}


def _side_by_side(grid: Grid, copies: int) -> Grid:
    """The grid of a picture that is so many of this one in a row."""
    width, height = grid.views[0, 2:].tolist()
    shifts = width * np.arange(copies)
    tiles = grid.views[1:] + shifts[:, None, None] * [1, 0, 1, 0]
    views = np.vstack([[0, 0, width * copies, height], tiles.reshape(-1, 4)])
    return grid._replace(views=views, lefts=(shifts[:, None] + grid.lefts).reshape(-1))


def _rates(pictures_per_second: float) -> Figures:
    tiles_per_second = pictures_per_second * len(_LARGE_GRID.views)  # the whole picture counts as one more
    return {"pictures_per_second": round(pictures_per_second, 2), "tiles_per_second": round(tiles_per_second)}


def _count_objects(results: Iterable[Any]) -> int:
    """Raises for a `Failure`."""
    return sum(len(result.xyxy) for result in results)


def _cpu_ms(work: Callable[[], object]) -> float:
    start = time.thread_time()
    work()
    return 1000 * (time.thread_time() - start)


def _peak_megabytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6)
