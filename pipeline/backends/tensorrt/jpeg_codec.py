"""Choosing nvJPEG's back end, which has to prove itself once on each kind of GPU."""

import hashlib
import logging
from contextlib import suppress

import numpy as np

from pipeline.backends.tensorrt.staging import Stager
from pipeline.concurrency import cores
from pipeline.errors import PipelineError, option
from pipeline.files import cache_dir, write_atomic
from pipeline.gpu import nvjpeg
from pipeline.gpu.cuda import Gpu, call, driver
from pipeline.images.pictures import DeviceImage
from pipeline.spec import Sidecar

log = logging.getLogger("pipeline")

# Sampling, height and width of the test pictures. Most sizes are no whole number of blocks.
_SAMPLES = (("420", 480, 640), ("420", 203, 317), ("422", 131, 250), ("444", 97, 75), ("Gray", 75, 333))
# Decoders may round differently. Both are in grey levels.
_MOST_MEAN_DIFFERENCE = 3
_MOST_DIFFERENCE = 24
# For photos of about 640x480, as docs/performance.md measures them.
_IMAGES_PER_CORE = 370  # in a second, with decoding on the CPU
_ENGINES_SHARE = 0.5  # of its own rate, which an engine keeps while CUDA kernels decode beside it


def open_codec(gpu: Gpu, decoder: str, sidecar: Sidecar | None = None) -> nvjpeg.Codec | None:
    """nvJPEG on the best of its back ends that `decoder` allows for an engine, or None to decode on the CPU."""
    if decoder == "cpu":
        return None
    backends = [nvjpeg.HARDWARE]
    if decoder == "gpu" or _outruns_the_cpu(sidecar):
        backends.append(nvjpeg.CUDA)
    try:
        for backend in backends:
            codec = nvjpeg.Codec(gpu, backend)
            if codec.available and _is_proven(codec):
                return codec
    except PipelineError as error:
        if decoder == "gpu":
            raise
        log.warning("warning: decoding JPEGs on the CPU: %s", error)
    if decoder == "gpu":
        raise PipelineError(f"nvJPEG does not work on this GPU. Use {option('decoder', 'cpu')}.")
    return None


def _outruns_the_cpu(sidecar: Sidecar | None) -> bool:
    """Whether an engine gains from decoding with CUDA kernels. Nothing is timed here, so that results repeat."""
    if sidecar is None or sidecar.verification is None:
        return False
    return _ENGINES_SHARE * sidecar.verification.images_per_second > _IMAGES_PER_CORE * cores()


def _is_proven(codec: nvjpeg.Codec) -> bool:
    """Whether the decoder gives the CPU's pixels. A pass is remembered for this GPU, driver and nvJPEG."""
    machine = f"{codec.gpu.name}, CUDA {call(driver.cuDriverGetVersion)}, nvJPEG {nvjpeg.version()}, {codec.name}"
    passed = cache_dir() / "jpeg-decoders" / hashlib.sha256(machine.encode()).hexdigest()[:16]
    with suppress(OSError):
        if passed.exists():
            return True
    fault = _fault(codec)
    if fault:
        log.warning("warning: not using the %s JPEG decoder on %s: %s", codec.name, codec.gpu.name, fault)
        return False
    with suppress(OSError):  # a read-only home costs only time
        write_atomic(passed, machine.encode())
    return True


def _fault(codec: nvjpeg.Codec) -> str | None:
    """How the decoder's test pictures differ from the CPU's. None if they do not."""
    import simplejpeg

    files = [simplejpeg.encode_jpeg(_picture(*size), 90, colorsubsampling=sampling) for sampling, *size in _SAMPLES]
    with codec.gpu.current():
        stager = Stager(codec.gpu, codec)
        jpegs, _ = stager.load(list(enumerate(files)))
        for (sampling, _, _), file, image in zip(_SAMPLES, files, stager.decode(jpegs, spin=True), strict=True):
            if image is None:
                return "it turns down whole files"
            difference = abs(_download(codec.gpu, image).astype(int) - simplejpeg.decode_jpeg(file))
            figures = f"up to {difference.max()} grey levels from the CPU's, and {difference.mean():.1f} on average"
            log.debug("The %s decoder's %s JPEG is %s", codec.name, sampling, figures)
            if difference.mean() > _MOST_MEAN_DIFFERENCE or difference.max() > _MOST_DIFFERENCE:
                return f"its pixels are {figures}"
    return None


def _picture(height: int, width: int) -> np.ndarray:
    """Smooth colours under grey noise: a pixel out of place shows, and the way of upsampling colours hardly does."""
    rows, columns = np.mgrid[:height, :width]
    colours = 80 * np.sin(np.dstack([rows / 15, columns / 20, (rows + columns) / 25]))
    noise = np.random.default_rng(0).integers(-40, 41, (height, width, 1))
    return (128 + colours + noise).astype(np.uint8)


def _download(gpu: Gpu, image: DeviceImage) -> np.ndarray:
    rows = np.empty((image.height, image.row_stride), np.uint8)
    stream = gpu.stream()
    call(driver.cuMemcpyDtoHAsync, rows.ctypes.data, image.pointer, rows.nbytes, stream.handle)
    stream.synchronize()
    return rows[:, : 3 * image.width].reshape(image.height, image.width, 3)
