"""`Detector` inside programs that use the GPU themselves."""

import subprocess
import sys
from itertools import cycle, islice

import cv2
import numpy as np
import pytest

from pipeline import Detector, ImageError, PipelineError
from tests.support import ROOT, assert_same, photos

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def engine(exported, built):
    return built(exported("yolov8n.pt"))


@pytest.fixture(scope="module")
def detector(engine):
    with Detector(engine) as detector:
        yield detector


@pytest.fixture(scope="module")
def room():
    return cv2.imread(str(photos()[0]))


def held():
    """Bytes of GPU memory in use, by all processes: these tests need the GPU to themselves."""
    from pipeline.gpu.cuda import Gpu

    free, total = Gpu().memory()
    return total - free


def test_torch_tensors_of_any_strides(detector, room):
    import torch

    tensor, grey = torch.from_numpy(room).cuda(), cv2.cvtColor(room, cv2.COLOR_BGR2GRAY)
    planar = tensor.permute(2, 0, 1).contiguous()
    for form in (tensor, planar.permute(1, 2, 0), torch.cat([tensor, tensor[..., :1]], 2)):
        assert_same(detector(form), detector(room))
    assert_same(detector(tensor[20:, 40:]), detector(room[20:, 40:]), pixels=1)
    assert_same(detector(torch.from_numpy(grey).cuda()), detector(grey))
    for wrong in (planar, tensor.float()):
        with pytest.raises(ImageError, match="uint8, HW or HWC"):
            detector(wrong)


def test_the_producers_stream_is_waited_for(detector, room):
    import torch

    source, expected = torch.from_numpy(room).cuda(), detector(room)
    late = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        late.copy_(source)
        assert_same(detector(late), expected)


def test_cupy_arrays_and_a_reused_buffer(detector, room):
    cupy = pytest.importorskip("cupy")
    frames, buffer = [room, room[::-1, ::-1]], cupy.asarray(room)
    assert_same(detector(buffer[::-1, ::-1]), detector(frames[1]))

    def camera():
        with cupy.cuda.Stream(non_blocking=True):
            for frame in islice(cycle(frames), 70):
                buffer.set(np.ascontiguousarray(frame))
                yield buffer

    expected = [detector(frame) for frame in frames]
    for number, result in enumerate(list(detector.stream(camera()))):
        assert_same(result, expected[number % 2])


PYCUDA = """
import sys, cv2, numpy as np
import pycuda.autoinit, pycuda.driver as cuda, pycuda.gpuarray as gpuarray
from pipeline import Detector

image = cv2.imread(sys.argv[2])
array = gpuarray.to_gpu(image)
with Detector(sys.argv[1]) as detector:
    expected = detector(image)
    for found in [detector(array), *detector.stream([array] * 3), *detector.stream(iter([array]))]:
        assert len(found) and np.allclose(found.xyxy, expected.xyxy, atol=0.1)
    assert len(detector(sys.argv[2]))
    assert (gpuarray.to_gpu(image).get() == image).all()
assert (array.get() == image).all()
from cuda.bindings import driver
assert int(driver.cuCtxGetCurrent()[1]) == pycuda.autoinit.context.handle
"""


def test_a_pycuda_program_keeps_its_context_and_passes_its_arrays(engine):
    pytest.importorskip("pycuda")
    done = subprocess.run([sys.executable, "-c", PYCUDA, engine, photos()[0]], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.exclusive
def test_closing_frees_the_gpus_memory(engine):
    levels = []
    for _ in range(3):  # the first round loads what TensorRT and nvJPEG keep for good
        with Detector(engine) as detector:
            assert len(list(detector.stream(photos(300)))) == 300
            busy = held()
        levels.append(held())
    assert levels[2] - levels[0] <= 16 << 20 and busy - levels[2] > 300 << 20


@pytest.mark.exclusive
def test_a_full_gpu_gives_one_message_and_no_hang(engine, room):
    from pipeline.gpu.cuda import Gpu

    gpu = Gpu()
    ballast = gpu.allocate(gpu.memory()[0] - (200 << 20))
    with pytest.raises(PipelineError, match=r"out of memory.*--batch"), Detector(engine) as detector:
        list(detector.stream(photos(64)))
    del ballast
    with Detector(engine) as detector:
        assert len(detector(room))


@pytest.mark.exclusive
def test_huge_photos_stay_within_bounded_memory(detector, room):
    large = cv2.imencode(".jpg", cv2.resize(room, (8000, 5325)))[1].tobytes()  # 128 MB when decoded
    before = held()
    results = list(detector.stream([large] * 96))
    assert held() - before < 3 << 30
    assert all(result.class_name[0] == "tv" and result.width == 8000 for result in results)
