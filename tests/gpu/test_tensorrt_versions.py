"""What can be checked without a GPU: the kernels compile, and the newest runtime has all that we call."""

import ast
from functools import reduce

import pytest

from tests.support import ROOT

RUNTIME = ROOT / "pipeline" / "gpu"


def attributes(file, *owners):
    """The names that the file reads from these expressions."""
    nodes = (node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if ast.unparse(node.value) in owners}


@pytest.mark.parametrize(
    ("owners", "kind", "least"),
    [
        (["self.native"], "IExecutionContext", 4),
        (["engine", "self._held[0]"], "ICudaEngine", 7),
        (["trt.runtime()"], "Runtime", 1),
        (["api"], "", 2),
        (["api.TensorIOMode"], "TensorIOMode", 1),
    ],
)
def test_every_call_of_the_runtime_exists_in_tensorrt_11(owners, kind, least):
    lean = pytest.importorskip("tensorrt_lean")
    used = attributes(ROOT / "pipeline/backends/tensorrt/engine.py", *owners) - {
        "gpu",
        "take",
    }
    assert lean.__version__.startswith("11.") and len(used) >= least
    assert used <= set(dir(reduce(getattr, filter(None, [kind]), lean)))


def test_the_logger_and_the_types_work_on_tensorrt_11(use_tensorrt):
    from pipeline.backends.tensorrt.engine import _dtype
    from pipeline.gpu import trt

    lean = use_tensorrt("tensorrt_lean")
    trt.logger().log(lean.ILogger.ERROR, "first\nsecond")
    assert trt.complaint().endswith("first second")
    assert [_dtype(kind).name for kind in (lean.float32, lean.float16, lean.int32)] == ["float32", "float16", "int32"]


def test_every_driver_call_exists():
    driver = pytest.importorskip("cuda.bindings.driver")
    used = set().union(
        *(attributes(file, "driver") for file in (ROOT / "pipeline").rglob("*.py") if file.name != "device.py")
    )
    assert "cuGraphLaunch" in used and used <= set(dir(driver))


@pytest.mark.parametrize("capability", ["7.5", "8.7", "12.0"])
def test_the_kernels_compile(capability, tmp_path, monkeypatch):
    pytest.importorskip("cuda.core")
    from pipeline.gpu.cuda import compile_kernel

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    codes = [compile_kernel(file.stem, capability) for file in (RUNTIME / "kernels").glob("*.cu")]
    assert len(codes) == 4 and all(code.startswith(b"\x7fELF") for code in codes)
