import pytest

from pipeline.gpu import trt


def for_ada(new_config):
    """`trt.new_config` for TensorRT-RTX without a GPU, which has to be told what to build for."""

    def configure(builder):
        config = new_config(builder)
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.api().ComputeCapability.SM89, 0)
        return config

    return configure


@pytest.fixture
def api(use_tensorrt, monkeypatch):
    """TensorRT-RTX, told which GPU to build for."""
    module = use_tensorrt("tensorrt_rtx")
    monkeypatch.setattr(trt, "new_config", for_ada(trt.new_config))
    return module
