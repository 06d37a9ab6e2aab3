import pytest

from pipeline.gpu import trt


@pytest.fixture
def api(use_tensorrt, monkeypatch):
    """TensorRT-RTX, told which GPU to build for."""
    module = use_tensorrt("tensorrt_rtx")
    new_config = trt.new_config

    def for_ada(builder):
        config = new_config(builder)
        config.num_compute_capabilities = 1
        config.set_compute_capability(module.ComputeCapability.SM89, 0)
        return config

    monkeypatch.setattr(trt, "new_config", for_ada)
    return module
