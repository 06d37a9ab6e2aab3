"""The hardware JPEG decoder is compared with the CPU's before it is used."""

import pytest

pytestmark = pytest.mark.gpu


@pytest.fixture
def open_codec(tmp_path, monkeypatch):
    from pipeline.backends.tensorrt import jpeg_codec
    from pipeline.gpu import nvjpeg
    from pipeline.gpu.cuda import Gpu

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if not nvjpeg.Codec(Gpu(), nvjpeg.HARDWARE).available:
        pytest.skip("needs a hardware JPEG decoder")
    return lambda decoder: jpeg_codec.open_codec(Gpu(), decoder)


def test_a_right_decoder_is_checked_once(open_codec, caplog):
    caplog.set_level("DEBUG", "pipeline")
    assert open_codec("auto").hardware
    assert "grey levels from the CPU's" in caplog.text
    caplog.clear()
    assert open_codec("auto").hardware
    assert not caplog.text


def test_a_decoder_that_swaps_red_and_blue_is_not_used(open_codec, monkeypatch, caplog):
    monkeypatch.setattr("pipeline.gpu.nvjpeg._RGB_INTERLEAVED", 6)  # nvJPEG's BGR
    assert open_codec("auto") is None
    assert "not using the hardware JPEG decoder" in caplog.text
    assert not open_codec("gpu").hardware
