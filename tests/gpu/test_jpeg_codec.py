"""Which JPEG decoder is chosen. Each of the GPU's is compared with the CPU's before it is used."""

from dataclasses import replace

import pytest

from pipeline import Detector
from pipeline.models.files import read_sidecar
from pipeline.spec import Verification
from tests.support import DEMO, SCENES, fake_engine, iou

pytestmark = pytest.mark.gpu


@pytest.fixture
def open_codec(tmp_path, monkeypatch):
    from pipeline.backends.tensorrt import jpeg_codec
    from pipeline.gpu.cuda import Gpu

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda *arguments: jpeg_codec.open_codec(Gpu(), *arguments)


@pytest.fixture
def hardware():
    from pipeline.gpu import nvjpeg
    from pipeline.gpu.cuda import Gpu

    if not nvjpeg.Codec(Gpu(), nvjpeg.HARDWARE).available:
        pytest.skip("needs a hardware JPEG decoder")


@pytest.fixture
def no_hardware(monkeypatch):
    from pipeline.gpu import nvjpeg

    class Codec(nvjpeg.Codec):
        def __init__(self, gpu, backend):
            super().__init__(gpu, backend)
            self.available = self.available and not self.hardware

    monkeypatch.setattr(nvjpeg, "Codec", Codec)


@pytest.fixture
def sidecar_for(exported, tmp_path):
    """sidecar_for(rate): that of an engine which does so many images a second."""
    sidecar = read_sidecar(fake_engine(tmp_path / "x.engine", exported(DEMO)))
    return lambda rate: replace(sidecar, verification=Verification("default", 8, 80, 80, rate))


def use_cores(monkeypatch, count):
    monkeypatch.setattr("pipeline.backends.tensorrt.jpeg_codec.cores", lambda: count)


def test_a_right_decoder_is_checked_once(open_codec, hardware, caplog):
    caplog.set_level("DEBUG", "pipeline")
    assert open_codec("auto").hardware
    assert "grey levels from the CPU's" in caplog.text
    caplog.clear()
    assert open_codec("auto").hardware
    assert not caplog.text


def test_a_decoder_that_swaps_red_and_blue_is_not_used(open_codec, hardware, sidecar_for, monkeypatch, caplog):
    monkeypatch.setattr("pipeline.gpu.nvjpeg.RGB_INTERLEAVED", 6)  # nvJPEG's BGR
    assert open_codec("auto", sidecar_for(1e6)) is None
    assert "not using the hardware JPEG decoder" in caplog.text
    assert "not using the CUDA JPEG decoder" in caplog.text


@pytest.mark.parametrize(("cores", "rate", "on_gpu"), [(4, 10_000, True), (4, 1_000, False), (32, 10_000, False)])
def test_cuda_kernels_decode_where_the_cpu_would_hold_the_engine_up(
    open_codec, no_hardware, sidecar_for, monkeypatch, cores, rate, on_gpu
):
    use_cores(monkeypatch, cores)
    assert (open_codec("auto", sidecar_for(rate)) is not None) == on_gpu


def test_an_engine_of_unknown_speed_gets_cuda_kernels_only_on_request(open_codec, no_hardware):
    assert open_codec("auto") is None
    assert open_codec("gpu").name == "CUDA"


@pytest.mark.parametrize("copies", [1, 20])  # nvJPEG decodes over 100 files in another way
def test_cuda_kernels_find_the_cpus_objects(exported, built, no_hardware, monkeypatch, copies):
    engine = built(exported(DEMO))
    files = SCENES[:8] * copies
    with Detector(engine, decoder="cpu") as detector:
        expected = list(detector.stream(files))
    use_cores(monkeypatch, 0)
    with Detector(engine) as detector:
        assert "JPEG decoding on the GPU" in detector.backend
        found = list(detector.stream(files))
    for ours, theirs in zip(found, expected, strict=True):
        clear = theirs.xyxy[theirs.confidence > 0.5]
        assert len(clear) and (iou(clear, ours.xyxy).max(axis=1) > 0.9).all()
