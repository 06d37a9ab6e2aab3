import hashlib
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline import Detector, JobOptions, PipelineError, run_job
from pipeline.video import public_name, urls
from tests.support import DEMO, ROOT, SCENES

TAG = re.compile(r"#[0-9a-f]{12}$")


@pytest.fixture(autouse=True)
def new_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(urls, "_first_logins", {})
    monkeypatch.setattr(urls, "_key", urls.functools.cache(urls._key.__wrapped__))


@pytest.mark.parametrize(
    "source",
    [
        "mail@home/what?.mp4",
        "/dev/video0",
        "C:/mail@home/what?.mp4",
        "C:\\mail@home\\a.mp4",
        "day/12:00@door.mp4",
        "12:00@door*.mp4",
        "http://host/clip@2x.ts",
        "http://nvr:8080/clip@2x.ts",
        "http://127.0.0.1:8080/@user/a@b/clip",
        "http://cdn.example.com:8080/@user/clip.ts",
        "rtsp://[::1]:554/a@b",
        "rtsp://nvr/cam/realmonitor?channel=2&subtype=0",
        "rtsp://nvr/h264Preview_01_main",
        "http://host/ParkingLotCamera2024/20240101T120000Z.mp4",
        "s3://bucket/date=2024/0f8fad5b-d9cb-469f-a165-70867728950e/a@2x.jpg",
    ],
)
def test_a_source_without_secrets_keeps_its_name(source):
    assert public_name(source) == source


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("rtsp://admin:secret@camera:554/1", "rtsp://camera:554/1"),
        ("rtsp://me@home.org:se@cret@camera/1", "rtsp://camera/1"),
        ("rtsp://me:secret@nvr/live?channel=2&subtype=0", "rtsp://nvr/live?channel=2&subtype=0"),
        ("http://me:secret@host/clip@2x.ts", "http://host/clip@2x.ts"),
        ("https://secret@host/a.ts", "https://host/a.ts"),
        ("ftp://me:secret@host/a.mp4", "ftp://host/a.mp4"),
        ("rtsp://admin:s@e/c?r#et@camera/1", "rtsp://***@camera/1#tag"),
        ("rtsp://admin:123/456@camera/1", "rtsp://***@camera/1#tag"),
        ("rtsp://admin:secret/1", "rtsp://***/1#tag"),
        ("http://camera/feed?user=me@home&pwd=secret&secret", "http://camera/feed?user=***&pwd=***&***#tag"),
        ("http://camera/feed?c2VjcmV0cw==", "http://camera/feed?***#tag"),
        ("http://camera/feed?stream=aB3dEf9h1jKlMnOp", "http://camera/feed?stream=***#tag"),
        ("http://host/a.ts#access_token=secret", "http://host/a.ts#tag"),
        ("http://host/a.ts;jsessionid=secret?channel=1", "http://host/a.ts;jsessionid=***?channel=1#tag"),
        ("http://host/exp=1~hmac=secret/a.ts", "http://host/exp=***/a.ts#tag"),
        ("rtsp://camera/user=me&password=se/cret&channel=1", "rtsp://camera/user=***&password=***&channel=1#tag"),
        ("rtsps://nvr:7441/aB3dEf9h1jKlMnOp", "rtsps://nvr:7441/***#tag"),
        ("http://host/0f8fad5b-d9cb-469f-a165-70867728950e/a.ts", "http://host/***/a.ts#tag"),
        ("rtmp://host/live/secret", "rtmp://host/live/***#tag"),
        ("RTMPS://host/secret", "RTMPS://host/***#tag"),
        ("rtmp://host/live?stream=secret", "rtmp://host/***#tag"),
        ("srt://host:9000?passphrase=secret&streamid=#!::u=secret", "srt://host:9000?passphrase=***&***#tag"),
    ],
)
def test_secrets_are_hidden(source, shown):
    assert TAG.sub("#tag", public_name(source)) == shown


@pytest.mark.parametrize(
    "pattern",
    [
        "http://host/a.ts?id={}",
        "http://host/a.ts;jsessionid={}",
        "rtmp://host/live/{}",
        "rtsp://user{}:secret@camera/1",
        "rtsp://user:{}@camera/1?id=1",
    ],
)
def test_urls_that_differ_in_a_hidden_part_keep_distinct_names(pattern):
    sources = [pattern.format(number) for number in range(200)]
    names = [public_name(source) for source in sources]
    assert len(set(names)) == len(sources)
    assert [public_name(source) for source in reversed(sources)] == names[::-1]


def name_in_a_new_process(source):
    code = "import sys; from pipeline.video import public_name; print(public_name(sys.argv[1]))"
    return subprocess.check_output([sys.executable, "-c", code, source], cwd=ROOT, text=True).strip()


def test_a_tag_lasts_for_one_user_and_tells_others_nothing(tmp_path, monkeypatch):
    source = "http://host/a.ts?pin=1234"
    name = public_name(source)
    assert name_in_a_new_process(source) == name
    assert name[-12:] not in hashlib.sha256(source.encode()).hexdigest()
    (key,) = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    assert name_in_a_new_process(source) != name


def test_names_stay_distinct_where_no_key_can_be_stored(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert public_name("http://host/?id=1") == public_name("http://host/?id=1") != public_name("http://host/?id=2")


@pytest.mark.parametrize(
    "source",
    [
        Path("rtsp://me:secret@127.0.0.1:1/live"),
        Path("https://127.0.0.1:1/clip.mp4?signature=secret"),
        " rtsp://me:secret@127.0.0.1:1/live",
        "'rtsp://me:secret@127.0.0.1:1/live'",
        "rtspsrc location=rtsp://me:secret@127.0.0.1:1/live ! decodebin",
    ],
)
def test_a_misspelt_url_keeps_its_secret(source, exported, tmp_path):
    model = exported(DEMO)
    with Detector(model) as detector:
        (failure,) = detector.stream(source)
        with pytest.raises(PipelineError, match="neither a file nor a stream") as raised:
            detector(source)
    assert "127.0.0.1:1" in failure.source
    assert "secret" not in f"{failure} {raised.value}"

    job = tmp_path / "job"
    summary = run_job(JobOptions([source, SCENES[0]], model=model, out=job / "results.jsonl"))
    assert summary.failed == 1
    assert not [file for file in job.iterdir() if b"secret" in file.read_bytes()]


@pytest.mark.parametrize("scheme", ["", "rtsp//", "rtsp:", "rtsp;//", "rtsp:\\\\", "RTSP:\\"])
def test_a_login_without_a_proper_scheme_is_hidden(scheme):
    source = f"{scheme}me:se@cret@127.0.0.1:1/live?token=secret"
    assert urls.holds_url(source)
    assert public_name(source) == "***@127.0.0.1:1/live?token=***"


@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_as_the_model_is_refused_without_its_secret(kind):
    with pytest.raises(PipelineError, match="is a URL") as raised:
        Detector(kind("https://me:secret@127.0.0.1:1/best.pt?signature=secret"))
    assert "secret" not in str(raised.value)


def test_a_file_that_is_named_like_a_url_keeps_its_name(tmp_path):
    file = tmp_path / "http:" / "me@home" / "clip.mp4"
    file.parent.mkdir(parents=True)
    file.touch()
    assert public_name(str(file)) == str(file)
