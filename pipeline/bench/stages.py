"""Where the time goes between files and records: each stage alone, then all of them overlapped."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, TypeVar

from pipeline.backends.inputs import fit
from pipeline.backends.onnxruntime.backend import OnnxBackend
from pipeline.detector import Detector
from pipeline.errors import PipelineError
from pipeline.geometry import to_planes
from pipeline.images.decode import read
from pipeline.outputs.records import json_line, record
from pipeline.results import Detections

Value = TypeVar("Value")
Clock = Callable[[str, Callable[[], Any]], Any]
STAGES = ("read", "decode", "preprocess", "inference", "write")


def first_images(detector: Detector, paths: Sequence[str]) -> list[str]:
    """A few whole batches of the first files that can be read."""
    tried = list(detector.stream(paths[: max(8, 4 * detector.batch)]))
    sample = [result.source for result in tried if result.source and not result.error]
    if not sample:
        raise PipelineError(f"{tried[0].source}: {tried[0].error}" if tried else "the source holds no image")
    return (sample * detector.batch)[: -(-len(sample) // detector.batch) * detector.batch]


def bench_stages(detector: Detector, paths: Sequence[str], sample: list[str], seconds: float) -> dict[str, Any]:
    """Milliseconds per image of each stage run on its own on `sample`, and the rate of the whole on `paths`."""
    backend, spent = detector._open(), Counter[str]()

    def clock(stage: str, work: Callable[[], Value]) -> Value:
        start, value = time.perf_counter(), work()
        spent[stage] += time.perf_counter() - start  # type: ignore[assignment]
        return value

    with tempfile.TemporaryFile() as sink:

        def write(results: list[Detections]) -> None:
            sink.writelines(json_line(record(result)) for result in results)

        step = _on_cpu if isinstance(backend, OnnxBackend) else _on_gpu
        for _ in range(2):  # the first round warms up
            spent.clear()
            for first in range(0, len(sample), detector.batch):
                files: list[bytes] = clock("read", partial(list, map(read, sample[first : first + detector.batch])))
                clock("write", partial(write, step(detector, backend, files, clock)))

        detector.warm_up()
        start, done = time.perf_counter(), 0
        for result in detector.stream(path for path in cycle(paths)):
            sink.write(json_line(record(result)))
            done += 1
            if (elapsed := time.perf_counter() - start) > seconds:
                break
    return {
        "stage_ms_per_image": {stage: spent[stage] * 1000 / len(sample) for stage in STAGES},
        "end_to_end_images_per_second": done / elapsed,
    }


def _on_cpu(detector: Detector, backend: Any, files: list[bytes], clock: Clock) -> list[Detections]:
    canvas = detector.spec.canvas
    fitted = clock("decode", lambda: [fit(file, canvas, None) for file in files])
    planes = clock("preprocess", lambda: [to_planes(pixels, at, canvas.pad) for pixels, at in fitted])
    each = [[i] for i in range(len(files))] if canvas.smaller else [list(range(len(files)))]
    work = (backend.infer([planes[i] for i in group], [fitted[i].at for i in group], True) for group in each)
    return clock("inference", lambda: [result for results in work for result in results])


def _on_gpu(detector: Detector, backend: Any, files: list[bytes], clock: Clock) -> list[Detections]:
    canvas, results = detector.spec.canvas, []

    def preprocess() -> None:
        stager.hand_over(runner.stream)
        runner.load(images, placements)
        runner.enqueue_letterbox()
        runner.stream.synchronize()

    def infer() -> list[Detections]:
        runner.enqueue_inference()
        runner.stream.synchronize()
        return runner.unpack(placements)

    with backend.gpu.current(), backend.stagers.lend() as stager, backend.runners.lend() as runner:
        groups = backend.stage(stager, files, True, {})
        for ready in filter(None, iter(lambda: clock("decode", partial(next, groups, None)), None)):
            _, images, places = zip(*ready, strict=True)
            placements = [at._replace(canvas_width=canvas.width, canvas_height=canvas.height) for at in places]
            clock("preprocess", preprocess)
            results += clock("inference", infer)
    return results
