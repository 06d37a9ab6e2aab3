"""`Detector` with the demo model, on both back ends."""

import gc
import multiprocessing
import queue
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle, islice, repeat

import cv2
import numpy as np
import pytest
from PIL import Image

from pipeline import Detector, ImageError, PipelineError, QueueFullError
from tests.support import DEMO, ROOT, SCENES, assert_same, iou

PATIENCE = 30  # seconds after which a test has hung


@pytest.fixture(scope="module")
def detector(demo_model):
    """It decodes on the CPU, so that a file and its array have the same pixels."""
    with Detector(demo_model, decoder="cpu") as detector:
        yield detector


@pytest.fixture(scope="module")
def scene():
    return cv2.imread(str(SCENES[0]))


@pytest.fixture(scope="module")
def arrays():
    return [cv2.imread(str(path)) for path in SCENES[:8]]


def test_it_finds_the_labelled_shapes(demo_model):
    with Detector(demo_model) as detector:
        results = list(detector.stream(SCENES))
    hits = []
    for path, found in zip(SCENES, results, strict=True):
        labels = np.loadtxt(ROOT / "samples" / "labels" / f"{path.stem}.txt", ndmin=2)
        for class_id, *box in labels:
            centre, size = np.reshape(box, (2, 2)) * (found.width, found.height)
            overlaps = iou([*centre - size / 2, *centre + size / 2], found.xyxy[found.class_id == class_id])
            hits.append((overlaps > 0.7).any())
    assert np.mean(hits) > 0.95
    assert sum(map(len, results)) < 1.1 * len(hits)


def test_a_result_depends_on_neither_neighbours_nor_position_nor_batch_size(demo_model):
    with Detector(demo_model) as detector:
        alone = [detector(path) for path in SCENES]
    for batch in (3, 32):
        with Detector(demo_model, batch=batch) as detector:
            for size in (2, 5, 13, 20, 70) * (1 if "ONNX" in detector.backend else 5):
                order = np.random.default_rng(size).integers(0, len(SCENES), size)
                for index, result in zip(order, detector.stream([SCENES[i] for i in order]), strict=True):
                    assert result.source == str(SCENES[index])
                    assert_same(result, alone[index])


def test_an_image_without_objects_gives_empty_arrays(detector, scene):
    _, blank, _ = detector.stream([scene, np.full((300, 200, 3), 114, np.uint8), scene])
    assert (blank.xyxy.shape, blank.confidence.shape, blank.class_id.shape) == ((0, 4), (0,), (0,))
    assert (blank.width, blank.height, blank.truncated) == (200, 300, False)


def test_every_form_of_an_image_gives_the_same(detector, scene):
    path = SCENES[0]
    expected = detector(scene)
    rgb = np.ascontiguousarray(scene[..., ::-1])
    bgra = cv2.cvtColor(scene, cv2.COLOR_BGR2BGRA)
    forms = [path, str(path), path.read_bytes(), Image.open(path), bgra, rgb[..., ::-1]]
    submitted = [detector.submit(form).result(PATIENCE) for form in forms]
    for found in [*detector.stream(forms), *detector.stream(iter(forms)), *submitted]:
        assert_same(found, expected)
    grey = cv2.cvtColor(scene, cv2.COLOR_BGR2GRAY)
    assert_same(detector(grey), detector(cv2.imencode(".png", grey)[1].tobytes()))


def test_a_stream_takes_one_image_or_a_stack_of_them(detector, scene):
    detector.warm_up()
    for inputs, images in ((scene, 1), (Image.open(SCENES[0]), 1), (np.stack([scene] * 2), 2)):
        assert [len(result) for result in detector.stream(inputs)] == [3] * images


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_an_image_with_its_channels_first_is_not_taken_for_grey_images(detector, channels):
    (result,) = detector.stream(np.zeros((channels, 48, 64), np.uint8))
    assert "channels last" in result.error


def test_boxes_of_a_large_image_are_in_its_own_pixels(detector, scene):
    small = cv2.resize(scene, (256, 192))
    large = detector(small.repeat(4, axis=0).repeat(4, axis=1))
    assert (large.width, large.height, len(large)) == (1024, 768, 3)
    assert large.xyxy == pytest.approx(detector(small).xyxy * 4, abs=0.01)


def test_a_bad_input_costs_no_other(detector, scene, tmp_path):
    inputs = [scene, tmp_path / "gone.jpg", b"text", np.zeros((3, 64, 64), np.uint8), 7, scene]
    for form in (list, iter):
        first, *failures, last = detector.stream(form(inputs))
        assert_same(first, last)
        assert len(first) == 3 and all(failure.error for failure in failures)
    with pytest.raises(ImageError, match=r"gone\.jpg"):
        _ = failures[0].xyxy
    with pytest.raises(ImageError, match=r"gone\.jpg"):
        detector(tmp_path / "gone.jpg")
    outcomes = [type(future.exception(PATIENCE)) for future in list(map(detector.submit, inputs))]
    assert outcomes == [type(None), *[ImageError] * 4, type(None)]


@pytest.mark.parametrize("scheme", ["rtsp", "https", "ftp", "s3"])
def test_a_call_with_a_url_does_not_show_its_password(detector, scheme):
    with pytest.raises(ImageError) as raised:
        detector(f"{scheme}://user:hunter2@127.0.0.1:1/camera?token=hunter2")
    assert "127.0.0.1" in str(raised.value) and "hunter2" not in str(raised.value)


def test_a_stream_is_lazy_and_survives_a_reused_buffer(detector, scene):
    frames = [scene, scene[:, ::-1]]
    buffer = scene.copy()
    made = count()

    def camera():
        for number in made:
            buffer[...] = frames[number % 2]
            yield buffer

    results = list(islice(detector.stream(camera()), 4))
    assert next(made) <= 30 * detector.batch
    for number, result in enumerate(results):
        assert_same(result, detector(frames[number % 2]))


def test_a_submitted_array_may_change_at_once(detector, arrays):
    buffer = np.empty((480, 640, 3), np.uint8)
    frames = [cv2.resize(array, (640, 480)) for array in arrays]
    futures = []
    for frame in frames:
        buffer[...] = frame
        futures.append(detector.submit(buffer))
    for future, frame in zip(futures, frames, strict=True):
        assert_same(future.result(PATIENCE), detector(frame))


def test_a_stream_answers_each_request_before_the_next_one_comes(detector, arrays, tmp_path):
    frames = [Image.open(path).resize((64, 48)) for path in SCENES[:2]]
    frames[0].save(tmp_path / "two.gif", save_all=True, append_images=frames[1:])
    requests = queue.SimpleQueue()
    results = detector.stream(iter(requests.get, None))
    with ThreadPoolExecutor(1) as thread:
        try:
            for path in SCENES[:3]:
                requests.put(path)
                assert thread.submit(next, results).result(PATIENCE).source == str(path)
                requests.put(tmp_path / "two.gif")
                assert [thread.submit(next, results).result(PATIENCE).frame for _ in range(2)] == [0, 1]
        finally:
            requests.put(None)
    assert list(results) == []


def test_inputs_that_were_taken_get_their_results_before_the_iterators_error(detector):
    def broken():
        yield from SCENES[:7]
        raise OSError("the camera is gone")

    results = []
    with pytest.raises(OSError, match="camera is gone"):
        results.extend(detector.stream(broken()))
    assert [result.source for result in results] == list(map(str, SCENES[:7]))


def test_an_iterator_runs_in_the_callers_torch_mode(detector, scene):
    import torch

    modes = []
    with torch.no_grad():
        list(detector.stream(modes.append(torch.is_grad_enabled()) or scene for _ in range(2)))
    assert modes == [False, False]


def test_threads_and_a_second_detector_do_not_disturb_each_other(detector, demo_model, arrays):
    expected = [detector(array) for array in arrays]
    rounds = range(100 if "ONNX" in detector.backend else 3000)
    with Detector(demo_model) as other, ThreadPoolExecutor(48) as threads:
        for i, result in enumerate(threads.map(lambda i: (other if i % 3 else detector)(arrays[i % 8]), rounds)):
            assert_same(result, expected[i % 8])


def test_calls_in_one_batch_each_get_their_own_conf_and_classes(runnable, arrays):
    choices = [{}, {"conf": 0.95}, {"classes": ["circle"]}, {"classes": [1, 2], "conf": 0.5}]
    for flags, more in (((), []), (("--nms", "runtime"), [{"conf": 0.001}])):
        model = runnable(DEMO, *flags)
        expected = []
        for options in choices + more:
            with Detector(model, **options) as alone:
                expected += [(array, options, alone(array)) for array in arrays]
        assert len({len(found) for array, _, found in expected if array is arrays[0]}) > 1
        expected = expected[::3] + expected[1::3] + expected[2::3]
        with Detector(model, batch=8, conf=0.3 if more else None) as shared:
            options = [{"conf": 0.25, **options} for _, options, _ in expected]
            futures = [shared.submit(array, **own) for (array, _, _), own in zip(expected, options, strict=True)]
            for future, (_, _, found) in zip(futures, expected, strict=True):
                assert_same(future.result(PATIENCE), found)


def test_each_class_can_have_its_own_threshold(detector, demo_model, arrays):
    everything = detector(arrays)
    scores = np.concatenate([found.confidence[found.class_id == 0] for found in everything])
    strict = round(float(np.median(scores)), 3)
    name = detector.names[0]
    with Detector(demo_model, conf=f"0.3,{name}={strict}") as own:
        assert own.thresholds.conf == 0.3
        ways = [own(arrays), own(arrays, conf={1: 0.3}), detector(arrays, conf={None: 0.3, 0: strict})]
    ways.append(list(detector.stream(arrays, conf=f"{name}={strict},0.3")))
    assert 0 < sum((found.class_id == 0).sum() for found in ways[0]) < len(scores)
    for results in ways:
        for found, full in zip(results, everything, strict=True):
            assert_same(found, full[full.confidence > np.where(full.class_id == 0, strict, 0.3)])


def test_a_call_takes_a_list(detector, scene):
    assert detector([]) == []
    first, second = detector((SCENES[1], scene))
    assert_same(first, detector(SCENES[1]))
    assert_same(second, detector(scene))
    with pytest.raises(ImageError, match="image 1 of the list"):
        detector([scene, b"text"])


def test_a_stream_takes_folders_and_globs(detector, tmp_path):
    files = [tmp_path / "a" / "one [1].jpg", tmp_path / "a" / "sub" / "two.JPG", tmp_path / "b.jpg"]
    (tmp_path / "a" / "sub").mkdir(parents=True)
    (tmp_path / "empty").mkdir()
    for file in files:
        shutil.copy(SCENES[0], file)
    names = list(map(str, files))
    for inputs in (tmp_path, [str(tmp_path / "a"), f"{tmp_path}/*.jpg"], iter([tmp_path / "a", files[2]]), files):
        assert [(found.source, len(found)) for found in detector.stream(inputs)] == [(name, 3) for name in names]
    empty, unmatched = detector.stream([tmp_path / "empty", f"{tmp_path}/*.png"])
    assert "holds no image" in empty.error and "matches" in unmatched.error


def test_a_stream_tracks_and_counts(detector, scene):
    frames = [scene[:, 28 - shift : 640 - shift] for shift in range(0, 32, 4)]
    left, top, right, bottom = detector(frames[0]).xyxy[0]
    x = (left + right) / 2 + 20
    results = list(detector.stream(frames, lines=[(x, top - 30, x, bottom + 30)], fps=10, conf=0.7))
    assert {frozenset(found.track_id.tolist()) for found in results[1:]} == {frozenset([1, 2, 3])}
    assert sum(len(found.events or ()) for found in results) == 1
    with pytest.raises(PipelineError, match="fps is for tracking"):
        next(detector.stream(frames, fps=10))


def test_a_full_queue_can_be_refused_and_is_counted(exported, monkeypatch):
    with Detector(exported(DEMO)) as detector:
        go = threading.Event()
        run = detector._backend.run
        monkeypatch.setattr(detector._backend, "run", lambda *arguments: go.wait(PATIENCE) and run(*arguments))
        futures = []
        with pytest.raises(QueueFullError):
            while True:
                futures.append(detector.submit(b"text", block=False))
        assert 0 < detector.stats().waiting <= detector.stats().capacity
        go.set()
    assert (detector.stats().waiting, detector.stats().images) == (0, len(futures))


def test_closing_finishes_what_was_submitted_and_refuses_more(demo_model):
    with Detector(demo_model) as detector:
        futures = [detector.submit(path) for path in SCENES]
    assert [future.result(0).source for future in futures] == list(map(str, SCENES))
    for use in (detector, detector.submit, lambda path: list(detector.stream([path]))):
        with pytest.raises(PipelineError, match="closed"):
            use(SCENES[0])


def test_closing_during_use_gives_every_user_a_pipeline_error(demo_model):
    detector = Detector(demo_model)
    never = queue.SimpleQueue()
    uses = [
        lambda: list(map(detector, cycle(SCENES))),
        lambda: list(detector.stream(SCENES * 100_000)),
        lambda: list(detector.stream(repeat(SCENES[0]))),
        lambda: list(detector.stream(iter(never.get, None))),
    ]
    with ThreadPoolExecutor(len(uses)) as threads:
        futures = [threads.submit(use) for use in uses]
        time.sleep(0.2)
        detector.close()
        errors = [future.exception(PATIENCE) for future in futures]
    never.put(None)
    assert all(type(error) is PipelineError and "closed" in str(error) for error in errors), errors


def test_a_detector_that_is_dropped_ends_its_threads(demo_model):
    before = set(threading.enumerate())
    detector = Detector(demo_model)
    assert len(list(detector.stream(SCENES))) == len(SCENES)
    started = set(threading.enumerate()) - before
    del detector
    gc.collect()
    for thread in started:
        thread.join(PATIENCE)
    assert started and not any(thread.is_alive() for thread in started)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_does_not_hang(detector):
    begun = [detector.stream(SCENES * 50), detector.stream(cycle(SCENES))]
    for results in begun:
        next(results)
    context = multiprocessing.get_context("fork")
    messages = context.SimpleQueue()

    def child():
        uses = [lambda: detector(SCENES[0]), lambda: detector.submit(SCENES[0]), lambda: list(detector.stream(SCENES))]
        for use in [*uses, lambda: list(begun[0]), lambda: list(begun[1])]:
            try:
                use()
            except PipelineError as error:
                messages.put(str(error))
        detector.close()

    process = context.Process(target=child, daemon=True)
    process.start()
    process.join(PATIENCE)
    assert process.exitcode == 0
    for _ in range(5):
        assert not messages.empty() and "forked" in messages.get()
    assert len(detector(SCENES[0])) == 3
    for results in begun:
        results.close()


def test_baked_thresholds_meet_what_they_can_exactly(detector, demo_model, arrays):
    busiest = max(arrays, key=lambda array: len(detector(array)))
    everything = detector(busiest)
    with Detector(demo_model, conf=0.4, classes=everything.class_name[1:], max_det=2) as narrow:
        found = narrow(busiest)
    wanted = np.flatnonzero((everything.confidence > 0.4) & np.isin(everything.class_id, everything.class_id[1:]))
    assert len(wanted) > 2 and not found.truncated
    assert found.xyxy == pytest.approx(everything.xyxy[wanted[:2]])


@pytest.mark.parametrize("options", [{"conf": 0.1}, {"iou": 0.5}, {"max_det": 1001}, {"agnostic": True}])
def test_only_an_engine_is_bound_by_its_baked_thresholds(demo_model, options):
    if demo_model.suffix == ".onnx":
        with Detector(demo_model, **options) as detector:
            assert vars(detector.thresholds).items() >= options.items()
    else:
        with pytest.raises(PipelineError, match=r"export .* --nms runtime"):
            Detector(demo_model, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["cirle"]}, "no class 'cirle'. Did you mean 'circle'"),
        ({"conf": "0.3,Cirle=0.5"}, "no class 'Cirle'. Did you mean 'circle'"),
        ({"conf": {"circle": 0.5, 0: 0.6}}, "two values for 'circle'"),
        ({"classes": [80]}, "no class '80'"),
        ({"conf": 25}, "between 0 and 1"),
        ({"bit_depth": 99}, "between 8 and 16"),
        ({"device": "gpu"}, "auto, cpu or"),
    ],
)
def test_what_cannot_be_met_is_refused(demo_model, options, message):
    with pytest.raises(PipelineError, match=message):
        Detector(demo_model, **options)


def test_a_runtime_tail_takes_any_thresholds(runnable, scene):
    def count_with(**options):
        with Detector(runnable(DEMO, "--nms", "runtime"), **{"conf": 1e-5, **options}) as detector:
            return len(detector(scene))

    assert count_with(conf=0, max_det=250) == 250
    assert count_with(iou=0.95) > count_with() > count_with(iou=0.01) > count_with(iou=0.01, agnostic=True)


def test_only_a_limit_that_the_user_did_not_set_marks_a_result(runnable, scene):
    def outcome(**options):
        with Detector(runnable(DEMO, "--nms", "runtime"), conf=0, iou=0.99, **options) as detector:
            found = detector(scene)
        return len(found), found.truncated

    assert outcome() == (1000, True)
    assert outcome(max_det=1000) == (1000, False)


def test_inference_imports_neither_torch_nor_export_nor_build(demo_model):
    program = "import sys, pipeline; pipeline.Detector(sys.argv[1])(sys.argv[2]); print(*sys.modules)"
    words = [sys.executable, "-c", program, demo_model, SCENES[0]]
    loaded = set(subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split())
    assert "pipeline.backends.finish" in loaded
    assert not loaded & {"torch", "pipeline.export", "pipeline.build"}
    assert "onnx_graphsurgeon" not in loaded or demo_model.suffix == ".onnx"  # the CPU back end crops its graph


def test_every_public_name_can_be_imported():
    import pipeline

    assert [getattr(pipeline, name).__name__ for name in pipeline.__all__] == pipeline.__all__
    assert set(pipeline.__all__) <= set(dir(pipeline))


def test_an_open_file_is_one_refused_input_and_not_one_for_each_line(exported):
    with Detector(exported(DEMO)) as detector, SCENES[0].open("rb") as file:
        (failure,) = detector.stream(file)
    assert "Give a path, encoded bytes" in failure.error
