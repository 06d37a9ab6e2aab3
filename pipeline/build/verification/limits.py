"""How far an engine may be from its graph.

The least limits suit trained models. Some networks amplify any rounding many times over, so each graph is also compared
with itself on pictures that have a grey level of noise, and its limits are widened by what that changes. In simulation,
such noise moves a model's results about as far as rounding moves those of INT8, and 4 to 14 times as far as FP16 does.
"""

from collections.abc import Sequence

import numpy as np

from pipeline.build.verification.agreement import STRAY_SHARE, Agreement, Tolerances, compared_thresholds
from pipeline.build.verification.reference import CheckPicture, Reference
from pipeline.build.verification.samples import too_few_objects
from pipeline.spec import Precision

LEAST_LIMITS: dict[Precision, Tolerances] = {
    "fp32": Tolerances(score=0.05, box=0.02, detail=0.03),
    "fp16": Tolerances(score=0.15, box=0.04, detail=0.05),
    "int8": Tolerances(score=0.7, box=0.12, detail=0.15),
}
_TIMES_THE_NOISE: dict[Precision, float] = {"fp32": 0.2, "fp16": 1, "int8": 2}
_MOST_OTHER_CLASSES = 0.75


def limits_for(reference: Reference, samples: Sequence[CheckPicture], precision: Precision) -> Tolerances:
    """The limits for an engine of this graph and precision."""
    least = LEAST_LIMITS[precision]
    baked = reference.spec.tail != "runtime" and not too_few_objects(samples)
    random = np.random.default_rng(0)
    with_noise = Agreement(least)
    for sample in samples:
        noise = random.integers(-1, 2, sample.picture.shape, np.int16)
        noisy = reference.sample((sample.picture + noise).clip(0, 255).astype(np.uint8))
        thresholds = compared_thresholds(sample, baked)
        with_noise.add(sample, noisy.detections(noisy.survivors(thresholds), with_masks=True), thresholds)

    gaps = with_noise.typical_gaps()
    factor = _TIMES_THE_NOISE[precision]
    return Tolerances(
        score=max(least.score, factor * gaps.score),
        box=max(least.box, factor * gaps.box),
        detail=max(least.detail, factor * gaps.detail),
        other_classes=min(STRAY_SHARE + factor * gaps.other_classes, _MOST_OTHER_CLASSES),
    )
