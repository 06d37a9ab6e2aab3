"""Prints the extra that gives this machine engines, or nothing if it cannot have them. Needs nothing installed."""

import sys

from pipeline.environment import gpu_extra, is_jetson, providers
from pipeline.errors import PipelineError
from pipeline.gpu import trt
from pipeline.gpu.device import check_driver, compute_capability, gpu_count


def main() -> None:
    if not gpu_count():
        return
    try:
        check_driver()
        will_install = providers("tensorrt") is None and not is_jetson()
        trt.check_gpu("GPU 0", compute_capability(0), trt.NEWEST if will_install else None)
    except PipelineError as error:
        print(f"Running on the CPU: {error}", file=sys.stderr)
    else:
        print(gpu_extra())


if __name__ == "__main__":
    main()
