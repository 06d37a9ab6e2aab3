"""Jobs that share their cameras out among processes."""

import json
import logging
import signal
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import cv2
import psutil
import pytest

from pipeline import PipelineError
from pipeline.job import JobObserver, JobOptions, cameras
from pipeline.job.model import RunningModel
from tests.job.support import records, refused
from tests.support import DEMO, SCENES, started
from tests.video import clips, servers

FRAMES = 12


@pytest.fixture
def recordings(tmp_path):
    """The URLs of three sliding scenes on a web server. Recordings lose no frame, so two jobs can be compared."""
    for number in range(3):
        scene = cv2.resize(cv2.imread(str(SCENES[number])), (320, 240))
        frames = [cv2.copyMakeBorder(scene, 0, 0, 4 * n, 64 - 4 * n, cv2.BORDER_REPLICATE) for n in range(FRAMES)]
        clips.write(tmp_path / f"{number}.mkv", frames)
    with servers.serving(lambda path: (tmp_path / path[1:6]).read_bytes()) as url:
        yield [f"{url}/{number}.mkv?token=hunter2" for number in range(3)]


@pytest.fixture
def watched(tmp_path):
    """Two cameras, each of which sends for a second, hangs up, and then comes back for good."""
    pictures = servers.camera_pictures(tmp_path)
    visits = (range(60), list(range(240)) * 20)
    with ExitStack() as stack:
        yield [stack.enter_context(closing(servers.Camera(pictures, *visits))) for _ in range(2)]


def by_source(path):
    return sorted(records(path), key=lambda record: record["source"])


def workers_of(process):
    commands = {child: child.as_dict(["cmdline"], ad_value=())["cmdline"] for child in process.children()}
    return [child for child, words in commands.items() if "pipeline.job.camera_process" in words]  # a zombie has none


def test_processes_give_the_records_and_counts_of_one(detect, recordings):
    options = {"zone": [(0, 0, 384, 0, 384, 240, 0, 240)], "stride": 2, "conf": 0.5, "batch": 1}
    alone = detect(*recordings, out="alone", counts="alone.json", jobs=1, **options)
    shared = detect(*recordings, out="shared", counts="shared.json", jobs=2, **options)
    assert by_source("shared") == by_source("alone")
    assert json.loads(Path("shared.json").read_bytes()) == json.loads(Path("alone.json").read_bytes())
    assert (shared.frames, shared.objects) == (3 * FRAMES // 2, alone.objects)
    assert shared.counts.to_dict()["zones"][0]["entries"] >= 3
    assert "hunter2" not in Path("shared").read_text()
    assert not workers_of(psutil.Process())


def test_one_address_with_two_logins_stays_two_sources(detect, recordings):
    plain = recordings[0].partition("?")[0]
    urls = [plain.replace("//", f"//{user}:hunter2@") for user in ("anna", "ben")]
    detect(*urls, urls[0], out="out", jobs=3)
    sources = [record["source"] for record in records("out")]
    assert [sources.count(source) for source in set(sources)] == [FRAMES, FRAMES]


def test_a_warning_about_the_model_comes_once_and_one_about_each_camera_each_time():
    class Sender:
        def __init__(self, *texts):
            self.messages = iter([*(cameras.LogMessage(logging.WARNING, text) for text in texts), None])

        def recv(self):
            return next(self.messages)

    senders = [Sender("low scores", "lost a", "lost a"), Sender("low scores", "lost b")]
    said = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cameras, "wait", list)
        patch.setattr(cameras.log, "log", lambda level, _, text: said.append(text))
        assert not list(cameras._results(dict.fromkeys(senders), ()))
    assert sorted(said) == ["lost a", "lost a", "lost b", "low scores"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_cameras_return_and_no_process_outlives_the_job(demo_model, watched, stop):
    urls = [camera.url for camera in watched]
    with started("detect", *urls, "--model", demo_model, "--track", "--jobs", 2) as process:
        events = {camera.name: [] for camera in watched}
        for line in process.stdout:
            record = json.loads(line)
            events[record["source"]] += [event["event"] for event in record.get("events", ())]
            if all("back" in seen for seen in events.values()):
                break
        assert list(events.values()) == [["lost", "back"]] * 2
        workers = workers_of(psutil.Process(process.pid))
        assert len(workers) == 2
        assert "hunter2" not in str([worker.cmdline() for worker in workers])
        process.send_signal(stop)
        _, messages = process.communicate(timeout=60)  # which ends when the workers have closed stderr too
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert messages.count("reconnecting") == 2
    assert "Traceback" not in messages
    assert "hunter2" not in messages


def test_a_process_that_dies_ends_the_job_with_a_message(detect, watched):
    class Killer(JobObserver):
        def add(self, result):
            workers = workers_of(psutil.Process())
            if len(workers) == 2:
                workers[0].kill()
                time.sleep(0.5)

    with pytest.raises(PipelineError, match="killed by signal 9"):
        detect(*(camera.url for camera in watched), jobs=2, observer=Killer())
    assert not workers_of(psutil.Process())


def test_the_error_of_a_process_is_the_jobs(exported, recordings):
    model = RunningModel(exported(DEMO), SimpleNamespace(names=()), None)
    with pytest.raises(PipelineError, match="unicorn"):
        list(cameras.watch(recordings, 2, model, JobOptions(recordings, classes=["unicorn"])))


@pytest.mark.parametrize(
    ("more", "options", "reason"),
    [
        (["in"], {}, "not every source"),
        ([], {"draw": "drawn"}, "all frames in one process"),
        ([], {"crops": "crops"}, "all frames in one process"),
        ([], {"format": "yolo", "out": "labels"}, "all frames in one process"),
    ],
)
def test_processes_are_refused_where_they_cannot_be_had(detect, recordings, more, options, reason):
    with refused(reason):
        detect(*more, *recordings, jobs=2, **options)


@pytest.mark.parametrize(
    ("count", "cores", "host_gib", "gpu_gib", "expected"),
    [
        (25, 16, 64, 80, 1),
        (26, 16, 64, 80, 2),
        (500, 64, 64, 80, 4),
        (100, 4, 64, 80, 2),
        (100, 16, 0, 80, 1),
        (100, 16, 64, 10, 3),
    ],
)
def test_on_a_gpu_there_are_as_many_processes_as_are_needed_and_fit(
    monkeypatch, count, cores, host_gib, gpu_gib, expected
):
    monkeypatch.setattr(cameras, "cores", lambda: cores)
    monkeypatch.setattr(cameras, "available_memory", lambda: host_gib << 30)
    assert cameras._processes_that_fit(count, gpu_gib << 30) == expected


def test_the_cpu_gets_one_process(exported):
    assert cameras.process_count(100, RunningModel(exported(DEMO), None, None), JobOptions(["0"])) == 1
