"""What can be checked without a GPU: the kernels compile, and our calls fit the newest TensorRT's runtime."""

import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from pipeline.backends.tensorrt import engine as engines
from pipeline.environment import driver_cuda
from pipeline.errors import PipelineError
from pipeline.gpu import trt
from pipeline.gpu.device import compute_capability
from pipeline.gpu.opening import open_gpu
from pipeline.models.files import EngineFile
from tests.support import ROOT


def strict_double(kind, **answers):
    """An object with only the attributes of one of TensorRT's classes. Its methods want as many arguments as theirs."""
    double = mock.NonCallableMock(spec_set=kind)

    def checked(name, answer):
        signatures = re.findall(rf"{name}\(self: [\w.]+(.*)\) ->", getattr(kind, name).__doc__)
        allowed = set()
        for parameters in signatures:
            most = len(re.findall(r", \w+: ", parameters))
            allowed.update(range(most - parameters.count(" = "), most + 1))

        def method(*arguments):
            assert len(arguments) in allowed, f"{name}{arguments}"
            return answer(*arguments) if callable(answer) and not isinstance(answer, mock.Base) else answer

        return mock.Mock(side_effect=method)

    for name, answer in answers.items():
        setattr(double, name, answer if isinstance(getattr(kind, name), property) else checked(name, answer))
    return double


def test_loading_and_running_an_engine_uses_only_what_tensorrt_11_has(use_tensorrt, monkeypatch):
    """This shows that the calls exist, not that they work: the lean runtime cannot load an engine without a GPU."""
    lean = use_tensorrt("tensorrt_lean")
    pytest.importorskip("cuda.bindings.driver")
    assert lean.__version__.startswith("11.")
    context = strict_double(
        lean.IExecutionContext,
        set_device_memory=None,
        set_input_shape=True,
        get_tensor_shape=(2, 5),
        set_tensor_address=True,
        set_aux_streams=None,
        execute_async_v3=True,
    )
    plan = strict_double(
        lean.ICudaEngine,
        num_io_tensors=2,
        num_aux_streams=1,
        device_memory_size_v2=4096,
        get_tensor_name=["in", "out"].__getitem__,
        get_tensor_dtype={"in": lean.float16, "out": lean.int32}.get,
        get_tensor_mode={"in": lean.TensorIOMode.INPUT, "out": lean.TensorIOMode.OUTPUT}.get,
        get_tensor_shape=(-1, 5),
        get_tensor_profile_shape=[(1, 5), (2, 5), (4, 5)],
        create_execution_context=context,
    )
    monkeypatch.setattr(trt, "runtime", lambda: strict_double(lean.Runtime, deserialize_cuda_engine=plan))
    monkeypatch.setattr("pipeline.gpu.memory.Buffer", lambda gpu, size: SimpleNamespace(pointer=256))
    gpu = SimpleNamespace(current=nullcontext, on_release=lambda *_: None, stream=lambda: SimpleNamespace(handle=7))

    engine = engines.Engine(EngineFile(Path("a.engine"), b"plan", None, None), gpu)
    ours = engines.Context(engine)
    ours.reshape("in", (2, 5))
    ours.bind("in", 512)
    ours.enqueue(SimpleNamespace(handle=9))

    assert engine.inputs == {"in": ("float16", (-1, 5), (1, 5), (2, 5), (4, 5))}
    assert engine.outputs["out"].dtype == "int32" and ours.shape("out") == (2, 5)
    plan.create_execution_context.assert_called_once_with(lean.ExecutionContextAllocationStrategy.USER_MANAGED)
    context.set_device_memory.assert_called_once_with(256, 4096)
    context.set_aux_streams.assert_called_once_with([7])
    context.execute_async_v3.assert_called_once_with(9)


def test_the_logger_works_on_tensorrt_11(use_tensorrt):
    lean = use_tensorrt("tensorrt_lean")
    trt.logger().log(lean.ILogger.ERROR, "first\nsecond")
    assert trt.complaint().endswith("first second")


@pytest.mark.parametrize("capability", ["7.5", "8.7", "12.0"])
def test_the_kernels_compile(capability, tmp_path, monkeypatch):
    pytest.importorskip("cuda.core")
    from pipeline.gpu.kernels.compiler import compile_kernel

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    codes = [compile_kernel(file.stem, capability) for file in (ROOT / "pipeline/gpu/kernels").glob("*.cu")]
    assert codes and all(code.startswith(b"\x7fELF") for code in codes)


def test_a_cuda_12_driver_gets_code_from_nvrtc_12_even_with_13_loaded_and_cached(tmp_path, monkeypatch):
    pytest.importorskip("nvidia.cuda_nvrtc")
    pytest.importorskip("nvidia.cu13")
    from pipeline.gpu.kernels import compiler

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    abi_versions = []
    for cuda in (13, 12):
        monkeypatch.setattr(compiler, "driver_cuda", lambda cuda=cuda: cuda)
        abi_versions.append(compiler.compile_kernel("nms", "8.6")[8])  # the ELF header's EI_ABIVERSION
    assert abi_versions == [8, 7]


def test_nvrtc_gives_its_reason_for_an_unknown_gpu():
    pytest.importorskip("cuda.core")
    from pipeline.gpu.kernels.compiler import compile_kernel

    with pytest.raises(PipelineError, match="gpu-architecture"):
        compile_kernel("nms", "99.0")


@pytest.mark.parametrize(
    ("version", "flags", "weak_flags"), [("8.6.1", 1, 1), ("9.3.0.post12", 1, 1), ("10.3.0", 2, 0), ("11.4.0", 2, None)]
)
def test_typing_goes_by_the_version_and_not_by_the_flags_that_exist(version, flags, weak_flags, monkeypatch):
    known = SimpleNamespace(EXPLICIT_BATCH=0, STRONGLY_TYPED=1)
    monkeypatch.setattr(trt, "api", lambda: SimpleNamespace(__version__=version, NetworkDefinitionCreationFlag=known))
    builder = SimpleNamespace(create_network=lambda flags: flags)
    assert trt.new_network(builder) == flags
    assert (trt.new_network(builder, weakly_typed=True) if trt.can_type_weakly() else None) == weak_flags


def test_the_debug_log_holds_tensorrts(use_tensorrt, caplog):
    lean = use_tensorrt("tensorrt_lean")
    logger = trt.logger()
    trt.complaint()
    with caplog.at_level("INFO", "pipeline"):
        logger.log(lean.ILogger.WARNING, "unasked")
    with caplog.at_level("DEBUG", "pipeline"):
        for severity in ("ERROR", "WARNING", "INFO", "VERBOSE"):
            logger.log(getattr(lean.ILogger, severity), severity)
    assert caplog.messages == ["TensorRT: ERROR", "TensorRT: WARNING", "TensorRT: INFO"]
    assert trt.complaint() == "ERROR"


@pytest.mark.gpu
def test_the_bare_driver_agrees_with_nvidias_bindings():
    from pipeline.gpu.cuda import call, driver

    assert compute_capability(0) == open_gpu(0).compute_capability
    assert driver_cuda() == call(driver.cuDriverGetVersion) // 1000
