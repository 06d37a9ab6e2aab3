"""Opening a GPU for TensorRT, or saying what is missing. Importing this needs neither TensorRT nor CUDA."""

from typing import TYPE_CHECKING

from pipeline.errors import PipelineError
from pipeline.gpu import trt
from pipeline.gpu.device import gpu_count

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu


def open_gpu(ordinal: int) -> "Gpu":
    """A GPU on which TensorRT works."""
    try:
        trt.api()  # first, since asking for a GPU waits for the driver, which `wake` may be starting meanwhile
    finally:
        if not gpu_count():
            raise PipelineError(
                "there is no NVIDIA GPU here, or no driver for it. The CPU runs a checkpoint or an ONNX file."
            )
    from pipeline.gpu.cuda import Gpu

    gpu = Gpu(ordinal)
    trt.check_gpu(gpu.name, gpu.compute_capability)
    return gpu
