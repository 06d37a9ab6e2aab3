import pytest


@pytest.fixture(scope="session")
def gpu():
    from pipeline.gpu.cuda import Gpu

    return Gpu(0)


@pytest.fixture(params=["cpu", pytest.param("nvdec", marks=pytest.mark.gpu)])
def decoder_gpu(request):
    """The `gpu` argument that chooses each decoder in turn."""
    return request.getfixturevalue("gpu") if request.param == "nvdec" else None
