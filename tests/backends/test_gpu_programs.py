"""`Detector` inside programs that use the GPU themselves."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import cv2
import numpy as np
import pytest

from pipeline import Detector, ImageError, OutOfMemoryError
from tests.support import DEMO, ROOT, SCENES, assert_same

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def engine(exported, tuned):
    return tuned(exported(DEMO))


@pytest.fixture(scope="module")
def detector(engine):
    with Detector(engine) as detector:
        yield detector


@pytest.fixture(scope="module")
def scene():
    return cv2.imread(str(SCENES[0]))


def held():
    """Bytes of GPU memory in use, by all processes: these tests need the GPU to themselves."""
    from pipeline.gpu.cuda import Gpu

    free, total = Gpu().memory()
    return total - free


def run_program(text, *arguments):
    words = [sys.executable, "-c", text, *arguments]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


BESIDE_TORCH = """
import sys, threading, cv2, torch
from pipeline import Detector
from pipeline.backends.tensorrt.engine import open_engine
from pathlib import Path

engine, path, neighbour = sys.argv[1:]
assert open_engine(Path(engine), 0).native.num_aux_streams, "this engine cannot show the fault"
tensor = torch.from_numpy(cv2.imread(path)).cuda()
stop = threading.Event()

def compute():
    while not stop.is_set():
        assert (torch.ones(1000, device="cuda") * 2).sum().item() == 2000
        torch.cuda.synchronize()

with Detector(engine) as detector:
    if neighbour == "thread":
        threading.Thread(target=compute).start()
    if neighbour == "graphs":
        detector.warm_up()
    try:
        expected = len(detector(tensor))
        assert [len(found) for found in detector.stream([tensor] * 2000)] == [expected] * 2000
        assert [len(detector(tensor)) for _ in range(10)] == [expected] * 10
        for found in detector.stream([path] * 1000):
            torch.cuda.synchronize()
            assert not found.error
    finally:
        stop.set()
"""


@pytest.mark.parametrize("neighbour", ["none", "thread", "graphs"])
def test_an_engine_with_auxiliary_streams_works_beside_torch(exported, tuned, neighbour):
    run_program(BESIDE_TORCH, tuned(exported("yolov8n.pt")), SCENES[0], neighbour)


def test_a_capture_leaves_the_default_stream_usable(exported, tuned, monkeypatch):
    """For the CUDA code that we cannot know of, such as a program's own extension."""
    import torch

    from pipeline.backends.tensorrt import engine, runner

    sums = []
    enqueue = engine.Context.enqueue

    def enqueue_and_compute(context, stream):
        enqueue(context, stream)
        sums.append(ones.sum().item())

    ones = torch.ones(8, device="cuda")
    monkeypatch.setattr(runner, "may_capture_graph", lambda: True)
    monkeypatch.setattr(engine.Context, "enqueue", enqueue_and_compute)
    with Detector(tuned(exported("yolov8n.pt"))) as detector:
        for _ in range(20):
            detector(SCENES[0])
    assert sums == [8] * 3  # twice as it is, once to capture, and then only replays


def test_changing_batch_sizes_keep_their_graphs(engine, monkeypatch):
    from pipeline.backends import open_backend
    from pipeline.backends.base import BackendOptions
    from pipeline.backends.tensorrt import runner
    from pipeline.gpu.cuda import Stream

    captures = []
    capture = Stream.capture
    monkeypatch.setattr(runner, "may_capture_graph", lambda: True)
    monkeypatch.setattr(Stream, "capture", lambda *arguments: captures.append(capture(*arguments)) or captures[-1])
    backend = open_backend(engine, BackendOptions())
    min_scores = np.full((1, 4), 0.25, np.float32)
    paths = list(map(str, SCENES * 2))
    expected = backend.run(paths[:32], min_scores, alone=True)
    for count in np.random.default_rng(0).permutation(np.tile(np.arange(1, 33), 4)):
        found = backend.run(paths[:count], min_scores, alone=True)
        for index in range(count):
            assert_same(found.image(index), expected.image(index))
    assert len(captures) == len({1, 2, 4, 8, 16, 24, 32}) and all(captures)


def test_torch_tensors_of_any_strides(detector, scene):
    import torch

    tensor, grey = torch.from_numpy(scene).cuda(), cv2.cvtColor(scene, cv2.COLOR_BGR2GRAY)
    planar = tensor.permute(2, 0, 1).contiguous()
    for form in (tensor, planar.permute(1, 2, 0), torch.cat([tensor, tensor[..., :1]], 2)):
        assert_same(detector(form), detector(scene))
    assert_same(detector(tensor[20:, 40:]), detector(scene[20:, 40:]), pixels=1)
    assert_same(detector(torch.from_numpy(grey).cuda()), detector(grey))
    with ThreadPoolExecutor(1) as thread:  # which has no CUDA context
        assert_same(thread.submit(detector, tensor).result(), detector(scene))
    for wrong in (planar, tensor.float()):
        with pytest.raises(ImageError, match="uint8, HW or HWC"):
            detector(wrong)


def test_the_producers_stream_is_waited_for(detector, scene):
    import torch

    source, expected = torch.from_numpy(scene).cuda(), detector(scene)
    late = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        late.copy_(source)
        assert_same(detector(late), expected)
        late.zero_()
        torch.cuda._sleep(400_000_000)
        late.copy_(source)
        assert_same(next(detector.stream(iter([late]))), expected)  # which another thread reads


def test_cupy_arrays_and_a_reused_buffer(detector, scene):
    cupy = pytest.importorskip("cupy")
    frames, buffer = [scene, scene[::-1, ::-1]], cupy.asarray(scene)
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
    assert len(next(detector.stream(gpuarray.to_gpu(image) for _ in range(1)))) == len(expected)
    assert (gpuarray.to_gpu(image).get() == image).all()
assert (array.get() == image).all()
from cuda.bindings import driver
assert int(driver.cuCtxGetCurrent()[1]) == pycuda.autoinit.context.handle
"""


def test_a_pycuda_program_keeps_its_context_and_passes_its_arrays(engine):
    pytest.importorskip("pycuda")
    run_program(PYCUDA, engine, SCENES[0])


@pytest.mark.exclusive
def test_closing_frees_the_gpus_memory(engine):
    levels = []
    for _ in range(3):  # the first round loads what TensorRT and nvJPEG keep for good
        with Detector(engine) as detector:
            assert len(list(detector.stream(SCENES * 10))) == 10 * len(SCENES)
            busy = held()
        levels.append(held())
    assert levels[2] - levels[0] <= 16 << 20 and busy - levels[2] > 100 << 20


@pytest.mark.exclusive
def test_a_full_gpu_gives_one_message_and_no_hang(engine, scene):
    from pipeline.gpu.cuda import Gpu
    from pipeline.gpu.memory import Buffer

    gpu = Gpu()
    ballast = Buffer(gpu, gpu.memory()[0] - (30 << 20))
    with pytest.raises(OutOfMemoryError, match=r"out of memory.*--batch"), Detector(engine) as detector:
        list(detector.stream(SCENES * 3))
    del ballast
    with Detector(engine) as detector:
        assert len(detector(scene))


@pytest.mark.exclusive
def test_huge_photos_stay_within_bounded_memory(detector, scene):
    large = cv2.imencode(".jpg", cv2.resize(scene, (8000, 6000)))[1].tobytes()  # 144 MB when decoded
    before = held()
    results = list(detector.stream([large] * 96))
    assert held() - before < 3 << 30
    assert all(len(result) == 3 and result.width == 8000 for result in results)
