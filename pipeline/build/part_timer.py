"""A process of `side_by_side`. It reads pickled parts until its input ends, and answers each with its fault or None."""

import os
import pickle
import sys
from contextlib import suppress
from typing import Any

from pipeline.build.builder import Settings, is_short_of_memory, prepare_formed
from pipeline.build.parts import Part
from pipeline.build.timing_cache import TimingCache
from pipeline.errors import PipelineError
from pipeline.gpu import trt
from pipeline.gpu.opening import open_gpu


def time_part(builder: Any, part: Part, settings: Settings) -> str | None:
    """Build a part, and keep only its timings. Returns why that failed, if it did."""
    assert settings.timing_cache
    try:
        _, parsed, config = prepare_formed(builder, part.graph, part.profile, settings)
        timings = TimingCache(config, settings.timing_cache, settings.overwrite_cache)
    except PipelineError as error:
        return str(error)
    plan = builder.build_serialized_network(parsed.network, config)
    reason = trt.complaint()
    if plan is None or is_short_of_memory(reason):  # then it skips kernels that it would otherwise choose
        return reason
    timings.save()
    return None


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # so that nothing that a library prints gets among the answers
    builder = None  # it takes seconds to make
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            part, settings, device = pickle.load(sys.stdin.buffer)
            with open_gpu(device).current():
                builder = builder or trt.new_builder()
                pickle.dump(time_part(builder, part, settings), answers)


if __name__ == "__main__":
    main()
