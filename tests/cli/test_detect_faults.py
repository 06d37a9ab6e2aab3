"""`detect` as a process that is interrupted, killed or cannot write."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress

import av
import pytest

from tests.support import DEMO, ROOT, SCENES, cli, started
from tests.video import clips


@pytest.fixture
def job(exported, tmp_path):
    """The start of a command line for eighty pictures and an empty file."""
    (tmp_path / "in").mkdir()
    for number in range(80):
        (tmp_path / f"in/{number:02}.jpg").symlink_to(SCENES[number % len(SCENES)])
    (tmp_path / "in/00 empty.jpg").touch()
    return ["detect", "--model", exported(DEMO), "--batch", 1, tmp_path / "in"]


def wait_for(process, file, content):
    while not (file.exists() and content in file.read_bytes()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def stop(words, out, when, how):
    """Signal a job once its output holds `when`. Returns its status and its messages."""
    with started(*words, "--out", out) as process:
        wait_for(process, out, when)
        process.send_signal(how)
        messages = process.communicate(timeout=120)[1]
    return process.returncode, messages


def sources(out):
    return [json.loads(line)["source"] for line in out.read_text().splitlines()]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_stopped_job_resumes_with_no_record_or_drawing_lost_or_doubled(job, tmp_path, how):
    out = tmp_path / "out.jsonl"
    words = [*job, "--draw", tmp_path / "drawn"]
    status, messages = stop(words, out, b"/02.jpg", how)
    if how != signal.SIGKILL:
        assert status == 130 and messages.splitlines()[-1] == "interrupted" and "Traceback" not in messages
        assert sources(out) and not list(tmp_path.glob("drawn/*.part*"))
    assert out.read_bytes().count(b"\n") < 81
    done = cli(*words, "--out", out, "--resume", cwd=ROOT)
    assert done.returncode == 1 and "1 input failed" in done.stderr  # the failure of the first run still counts
    assert sources(out) == sorted(map(str, (tmp_path / "in").iterdir()))
    assert len(list(tmp_path.glob("drawn/??.jpg"))) == 80


def test_a_job_killed_in_a_video_resumes(job, tmp_path):
    video = clips.write(tmp_path / "clip.mp4", 250)
    out = tmp_path / "out.jsonl"
    words = [*job[:-1], SCENES[0], video, SCENES[1], "--stride", 2, "--draw", tmp_path / "drawn"]
    stop(words, out, b'"frame":2,', signal.SIGKILL)
    assert b'"frame":248' not in out.read_bytes()
    assert cli(*words, "--out", out, "--resume").returncode == 0
    assert [json.loads(line).get("frame") for line in out.read_text().splitlines()] == [None, *range(0, 250, 2), None]
    assert len([path for path in tmp_path.glob("drawn/**/[!.]*") if path.is_file()]) == 3


def test_a_killed_job_of_labels_needs_resume_and_then_knows_every_label(job, tmp_path):
    words = [*job, "--format", "yolo", "--out", tmp_path / "labels"]
    with started(*words) as process:
        wait_for(process, tmp_path / "labels/.errors.jsonl.resume", b"/02.jpg")
    refused = cli(*words, cwd=ROOT)
    assert refused.returncode == 2 and "is unfinished. Continue it with --resume" in refused.stderr
    assert cli(*words, "--resume", cwd=ROOT).returncode == 1
    assert len(list(tmp_path.glob("labels/??.txt"))) == 80


def test_a_hang_up_leaves_the_drawing_of_a_stream_playable(job, tmp_path):
    clips.write(tmp_path / "clip.ts", 30)
    clip = (tmp_path / "clip.ts").read_bytes()

    def send(server):
        with suppress(OSError), server.accept()[0] as connection:
            while True:
                connection.sendall(clip)
                time.sleep(0.2)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send, args=[server], daemon=True).start()
        words = [*job[:-1], f"tcp://127.0.0.1:{server.getsockname()[1]}", "--draw", tmp_path / "drawn"]
        status, _ = stop(words, tmp_path / "out.jsonl", b"\n", signal.SIGHUP)
    (drawing,) = tmp_path.glob("drawn/*.mp4")
    with av.open(drawing) as video:
        frames = sum(1 for _ in video.decode(video=0))
    assert status == 130 and frames >= len(sources(tmp_path / "out.jsonl")) >= 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
@pytest.mark.parametrize("named", [True, False])
def test_a_full_disk_is_one_message(job, named):
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        words = [*job[:-1], *SCENES[:3], *(["--out", "/dev/full"] if named else [])]
        done = cli(*words, capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert done.stderr == f"error: {'/dev/full' if named else 'stdout'}: No space left on device\n"


def test_a_closed_pipe_ends_the_job_quietly(job):
    with started(*job) as process:
        assert "error" in json.loads(process.stdout.readline())
        process.stdout.close()
        assert process.wait(120) == 2
        assert len(process.stderr.read().splitlines()) == 1  # about the empty file


def test_sigterm_ends_a_job_whose_reader_has_stalled(job):
    with started(*job[:-1], *[job[-1] / "00 empty.jpg"] * 3000) as process:
        for _ in range(50):  # failures are named up to here; their records then fill the pipe
            process.stderr.readline()
        time.sleep(1)
        process.terminate()
        assert process.wait(60) == 130
