"""Running an engine as `detect` does, and judging what it finds."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import onnx

from pipeline.backends.base import Backend, BackendOptions
from pipeline.build.verification.agreement import MOST_OBJECTS, Agreement, Tolerances, compared_thresholds
from pipeline.build.verification.limits import limits_for
from pipeline.build.verification.reference import CheckPicture, Reference
from pipeline.build.verification.samples import USERS_PICTURES, choose_samples, generated_samples
from pipeline.models.files import EngineFile
from pipeline.results import Failure
from pipeline.spec import Precision, Spec

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

_SPEED_SECONDS = 0.3


@dataclass(frozen=True)
class Baseline:
    """What an engine is held to: the graph's results for some pictures, and how far it may be from them."""

    samples: Sequence[CheckPicture]
    limits: Tolerances
    # A model is sure of its user's easy pictures even with a wrong layer. On strange ones, its scores show the fault.
    # They are judged apart, or their many objects would hide the faults that only the user's pictures show.
    generated: "Baseline | None" = None

    @classmethod
    def of(
        cls, model: onnx.ModelProto, spec: Spec, precision: Precision, users_pictures: Iterable[np.ndarray] = ()
    ) -> "Baseline":
        """Run a graph that ends at the candidates, on the CPU. For INT8, that is the graph with Q/DQ nodes."""
        reference = Reference(model, spec)
        pictures = list(islice(users_pictures, USERS_PICTURES))
        samples = choose_samples(reference, pictures)
        generated = None
        if pictures:
            strange = generated_samples(reference)
            generated = cls(strange, limits_for(reference, strange, precision))
        return cls(samples, limits_for(reference, samples, precision), generated)


@dataclass(frozen=True)
class Verdict:
    """How an engine agrees with its graph."""

    by_batch: dict[int, Agreement]  # at batch 1 and at the full batch
    generated: "Verdict | None" = None  # as in `Baseline`

    @property
    def objects(self) -> int:
        return sum(agreement.objects for agreement in self.by_batch.values())

    @property
    def matched(self) -> int:
        return sum(agreement.matched for agreement in self.by_batch.values())

    @property
    def fault(self) -> str | None:
        """What is wrong at the first batch size at which something is."""
        for batch, agreement in self.by_batch.items():
            faults = agreement.faults()
            if faults:
                return f"at batch {batch}, {' and '.join(faults)}"
        if self.generated and self.generated.fault:
            return f"on generated images {self.generated.fault}"
        return None


def check_engine(file: EngineFile, gpu: "Gpu", baseline: Baseline) -> Verdict:
    """Load one of our detectors' engines, and compare it with the baseline of its graph."""
    from pipeline.backends.tensorrt.backend import TensorRTBackend

    assert file.sidecar and file.sidecar.spec
    max_det = min(file.sidecar.spec.thresholds.max_det, MOST_OBJECTS)
    with closing(TensorRTBackend(file, gpu, BackendOptions(max_det=max_det, decoder="cpu"))) as backend:
        return check_backend(backend, baseline)


def check_backend(backend: Backend, baseline: Baseline) -> Verdict:
    """Compare a loaded model with the baseline, on one picture at a time and on full batches."""
    baked = backend.spec.tail != "runtime"
    by_batch = {}
    for size in sorted({1, backend.batch}):
        batches = _batches(baseline.samples, size)
        agreement = Agreement(baseline.limits, repeats=len(batches) * size / len(baseline.samples))
        for batch in batches:
            thresholds = [compared_thresholds(sample, baked) for sample in batch]
            confs = np.array([entry.conf for entry in thresholds], np.float32)
            min_scores = np.repeat(confs[:, None], len(backend.spec.names), axis=1)
            results = backend.run([sample.picture for sample in batch], min_scores, alone=True)
            for index, sample in enumerate(batch):
                found = results.image(index)
                if isinstance(found, Failure):
                    raise found.exception()
                agreement.add(sample, found, thresholds[index])
        by_batch[size] = agreement
    return Verdict(by_batch, check_backend(backend, baseline.generated) if baseline.generated else None)


def measure_speed(file: EngineFile, gpu: "Gpu") -> float:
    """The images per second of an engine alone, at the shape that it was tuned for, as `bench` measures them."""
    from pipeline.backends.tensorrt.engine import Engine
    from pipeline.bench.engine import EngineTimer

    gc.collect()  # frees the GPU memory of the check before
    engine = Engine(file, gpu)
    with gpu.current():
        timer = EngineTimer(engine, {name: port.usual for name, port in engine.inputs.items()})
        return timer.images_per_second(_SPEED_SECONDS)


def _batches(samples: Sequence[CheckPicture], size: int) -> list[list[CheckPicture]]:
    """All samples, in batches of exactly `size` that share a canvas. Samples are repeated to fill them."""
    by_canvas = defaultdict(list)
    for sample in samples:
        by_canvas[sample.placement.canvas_height, sample.placement.canvas_width].append(sample)
    batches = []
    for alike in by_canvas.values():
        for start in range(0, len(alike), size):
            batches.append([alike[(start + place) % len(alike)] for place in range(size)])
    return batches
