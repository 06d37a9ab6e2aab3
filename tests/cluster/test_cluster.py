"""Every Ray here is started by the test, on loopback, and so is the S3 server."""

import io
import ipaddress
import json
import logging
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
from PIL import Image

from pipeline import Detector, cluster
from pipeline.cluster import stores
from pipeline.cluster.connection import starting_privately
from pipeline.errors import PipelineError
from pipeline.outputs.records import record
from pipeline.results import Failure
from tests.support import DEMO, ROOT, SCENES, cli, share_found
from tests.video import clips

ray = pytest.importorskip("ray")


def three_pages():
    first, *others = map(Image.open, SCENES[:3])
    file = io.BytesIO()
    first.save(file, "TIFF", save_all=True, append_images=others)
    return file.getvalue()


DARK_12_BITS = cv2.imencode(".png", np.arange(1500, dtype=np.uint16).reshape(30, 50))[1].tobytes()


@pytest.fixture(scope="module")
def model(exported):
    return exported(DEMO)


@pytest.fixture(scope="module")
def bucket():
    """The settings that lead to a store with s3://photos/day 1/."""
    from moto.server import ThreadedMotoServer
    from pyarrow import fs

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        dummies = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "EC2_METADATA_DISABLED": "true"}
        for name, value in (dummies | {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}).items():
            patch.setenv(f"AWS_{name}", value)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"127.0.0.1:{server.get_host_and_port()[1]}"
        store = fs.S3FileSystem(endpoint_override=endpoint, scheme="http", region="us-east-1", allow_bucket_creation=1)
        store.create_dir("photos")
        files = {"a/b.jpg": SCENES[0].read_bytes(), "a-é%20.JPG": SCENES[1].read_bytes(), "bad.jpg": b"no image"}
        files |= {"b.tif": three_pages(), "dark.png": DARK_12_BITS}
        for name, content in (files | {"notes.txt": b"text", ".hidden/a.jpg": b"hidden"}).items():
            with store.open_output_stream(f"photos/day 1/{name}") as file:
                file.write(content)
        yield f"?endpoint_override={endpoint}&scheme=http&region=us-east-1"
        server.stop()


def records(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def alone(model, paths, **options):
    with Detector(model, **options) as detector:
        return [record(result) for result in detector.stream(paths)]


def assert_same(got, wanted):
    """But for the last digit, which depends on how threads split the sums."""
    assert [{**r, "detections": 0} for r in got] == [{**r, "detections": 0} for r in wanted]
    ours, theirs = ([d for r in side for d in r.get("detections", [])] for side in (got, wanted))
    assert [d["name"] for d in ours] == [d["name"] for d in theirs] != []
    assert [x for d in ours for x in d["box"]] == pytest.approx([x for d in theirs for x in d["box"]], abs=0.011)


def descendants(word):
    """The processes that this test started whose command line holds `word`."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            found += [process] * (word in " ".join(process.cmdline()))
        except psutil.NoSuchProcess:
            continue
    return found


def test_a_private_ray_gives_the_same_records_from_disk_and_s3_and_stays_on_loopback(model, bucket, tmp_path):
    pages = tmp_path / "pages.tif"
    pages.write_bytes(three_pages())
    words = ("samples/images", "gone.jpg", pages, f"s3://photos/day 1/{bucket}", "--model", model)
    words += ("--classes", "star,circle")
    addresses, servers = set(), []
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(cli, "detect", *words, "--device", "all", cwd=ROOT)
        while not job.done():
            ours = {process.pid for process in descendants("")}
            sockets = [entry for entry in psutil.net_connections() if entry.pid in ours]
            addresses |= {ipaddress.ip_address(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end}
            servers += descendants("dashboard/dashboard.py")  # the process that probes cloud metadata addresses
            time.sleep(0.3)
    assert addresses and not servers
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)

    done = job.result()
    assert done.returncode == 1, done.stderr
    names = [str(scene.relative_to(ROOT)) for scene in SCENES] + ["gone.jpg"] + [str(pages)] * 3
    names += [f"s3://photos/day 1/{name}" for name in ("a/b.jpg", "a-é%20.JPG", *["b.tif"] * 3, "bad.jpg")]
    inputs = [*SCENES, ROOT / "gone.jpg", pages, *SCENES[:2], pages, b"no image"]
    wanted = alone(model, inputs, classes=["star", "circle"])
    *got, dark = records(done)
    assert_same(got, [{**entry, "source": name} for entry, name in zip(wanted, names, strict=True)])
    assert "--bit-depth" in dark["error"]


def test_a_python_caller_keeps_its_environment_and_reads_its_own_spelling(model, tmp_path):
    (tmp_path / "dark.png").write_bytes(DARK_12_BITS)
    program = """if True:
        import os, sys, ray.data
        from ray.data._internal.usage.collector import usage_collection_disabled
        from pipeline import cluster
        before = dict(os.environ)
        for result in cluster.stream(sys.argv[2:], sys.argv[1], {"conf": 0.5}, devices="all", address=None):
            print(dict(os.environ) == before, usage_collection_disabled(), result.error)
    """
    words = [sys.executable, "-c", program, model, SCENES[0], tmp_path / "dark.png"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    found, failed = done.stdout.splitlines()
    assert found == "True True None"
    assert failed.startswith("True True") and "with bit_depth" in failed


def test_a_folder_in_tiles_runs_however_long_a_task_takes(model, tmp_path):
    for scene in SCENES[:2]:
        (tmp_path / scene.name).symlink_to(scene)
    program = """if True:
        import json, sys, ray.data
        from pipeline import cluster
        ray.data.DataContext.get_current().execution_no_progress_timeout_s = 0.01  # in place of Ray's half an hour
        for result in cluster.stream(sys.argv[2], sys.argv[1], {"tile": True}):
            print(json.dumps(result.to_dict()))
    """
    words = [sys.executable, "-c", program, model, tmp_path]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert_same(records(done), alone(model, tmp_path, tile=True))


@pytest.fixture
def two_machines():
    """The address of a cluster of two nodes. While it lasts, new processes inherit its token, and see no GPU."""
    from ray.cluster_utils import Cluster

    with starting_privately():
        nodes = Cluster()
        try:
            for _ in range(2):
                needs = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
                nodes.add_node(wait=False, include_dashboard=False, **needs)
            yield nodes.address
        finally:
            nodes.shutdown()


def test_killing_a_busy_worker_loses_and_repeats_nothing(model, two_machines, tmp_path):
    paths = [tmp_path / f"{number:04}.jpg" for number in range(20 * len(SCENES))]
    for number, path in enumerate(paths):
        path.symlink_to(SCENES[number % len(SCENES)])
    video = cv2.VideoWriter(str(tmp_path / "last.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (640, 480))
    for scene in SCENES[::6]:
        video.write(cv2.imread(str(scene)))
    video.release()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(cli, "detect", tmp_path, "--model", model, "--ray", two_machines, "--stride", 2)
        while not (job.done() or (busy := descendants("(Worker)).submit"))):
            time.sleep(0.05)
        assert not job.done(), job.result().stderr
        busy[0].kill()
    done = job.result()
    assert done.returncode == 0, done.stderr
    assert "2 CPU workers" in done.stderr
    wanted = [{**entry, "source": str(path)} for entry, path in zip(alone(model, SCENES) * 20, paths, strict=True)]
    assert_same(records(done), wanted + alone(model, [tmp_path / "last.avi"])[::2])


def test_a_missing_object_is_a_failure_and_a_missing_source_an_error(bucket):
    inputs = stores.expand([f"s3://photos/day 1/bad.jpg{bucket}", f"s3://photos/day 2{bucket}"])
    assert (inputs[0].source, stores.fetch(inputs[0])) == ("s3://photos/day 1/bad.jpg", b"no image")
    assert isinstance(inputs[1], Failure)
    assert "cannot read it" in stores.fetch(inputs[0]._replace(path="photos/deleted.jpg")).error
    with pytest.raises(PipelineError, match="s3://photos/day 2: no image"):
        stores.expand([f"s3://photos/day 2{bucket}"])


def test_what_cannot_run_is_refused_before_ray_starts(model, bucket):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for sources, devices, cluster_address, cause in [
            (SCENES, [0, 1], None, "runs on the CPU|GPU|TensorRT"),
            (SCENES, [0], address, "Leave out device"),
            (SCENES, "all", f"ray://{address}", "HOST:PORT"),
            (SCENES, "all", address, "no Ray cluster answers"),
            ([f"rtsp://{address}/live"], "all", None, "stream or webcam"),
            ([f"s3://key:se/cret@photos/a.jpg{bucket}"], "all", None, "holds a password"),
        ]:
            with pytest.raises(PipelineError, match=cause):
                cluster.stream(sources, model, {}, devices, cluster_address)


def test_folders_and_globs_are_listed_before_the_work_is_shared_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("day", "empty"):
        (tmp_path / folder).mkdir()
    for name in ("a.jpg", "b[1].jpg", "c.mp4", "notes.txt"):
        (tmp_path / "day" / name).touch()
    files = [stores.File(f"day/{name}", str(tmp_path / "day" / name), False) for name in ("a.jpg", "b[1].jpg")]
    video = stores.File("day/c.mp4", str(tmp_path / "day/c.mp4"), True)
    assert stores.expand(["day"]) == stores.expand("day") == stores.expand(Path("day")) == [*files, video]
    assert stores.expand(["day/*.jpg"]) == stores.expand(["day/a.jpg", "day/b[1].jpg"]) == files
    failures = stores.expand(["day/a.jpg", "empty", "day/*.png"])[1:]
    assert [(failure.source, bool(failure.error)) for failure in failures] == [("empty", True), ("day/*.png", True)]


def test_a_video_is_a_task_of_its_own():
    tasks = cluster._tasks(stores.expand(["a.jpg", "b.jpg", "c.jpg", "d.mp4", "e.mp4", Failure("f", ""), "g.jpg"]), 2)
    assert ["".join(entry.source[0] for entry in task) for task in tasks] == ["ab", "c", "d", "e", "fg"]


@pytest.mark.gpu
def test_a_gpu_worker_finds_what_a_detector_does(model, tuned):
    engine = tuned(model)
    paths = SCENES
    done = cli("detect", *paths, "--model", engine, "--device", "all")
    assert done.returncode == 0, done.stderr
    assert "GPU worker" in done.stderr
    assert [entry["source"] for entry in records(done)] == list(map(str, paths))
    with Detector(engine) as detector:
        assert share_found(detector.stream(paths), records(done), 0.9) > 0.97


def test_a_checkpoint_tracks_and_counts_in_a_video_as_on_one_device(tmp_path):
    scene = cv2.resize(cv2.imread(str(SCENES[0])), (320, 240))
    clip = clips.write(tmp_path / "a.mp4", [np.roll(scene, 2 * step, axis=1) for step in range(6)])
    words = ("detect", clip, "--model", DEMO, "--zone", "0,0,320,0,320,240,0,240", "--conf", "0.3,star=0.4")
    on_ray = cli(*words, "--device", "cpu", "--ray", "local", "--counts", tmp_path / "ray.json")
    here = cli(*words, "--device", "cpu", "--counts", tmp_path / "here.json")
    assert on_ray.returncode == 0, on_ray.stderr
    assert_same(records(on_ray), records(here))
    counts = json.loads((tmp_path / "ray.json").read_bytes())
    assert counts == json.loads((tmp_path / "here.json").read_bytes()) and counts["zones"][0]["entries"] > 0
    assert "only video files" in cli(*words, "--ray", "local", "--files-from", "-", input=str(SCENES[0])).stderr
