"""What the server answers to requests that are in order, and to mistakes."""

import io
import json
import re
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from starlette.applications import Starlette

from pipeline import Detector
from pipeline.cli import main
from pipeline.serve import create_app
from pipeline.serve.forms import file_in_form
from tests.serve.servers import PATIENCE, answer_on, begun, metrics, running
from tests.support import DEMO, SCENES

PHOTO = SCENES[0].read_bytes()


def written_by_detect(folder, model, image, *flags):
    out = folder / "results.jsonl"
    assert main(["detect", str(image), "--model", str(model), "--out", str(out), *flags]) == 0
    return json.loads(out.read_text())


@pytest.mark.parametrize("options", [{}, {"conf": "0.001"}, {"conf": "0.001", "classes": "0,2"}])
def test_the_answer_is_the_record_of_detect(client, exported, tmp_path, options):
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    expected = written_by_detect(tmp_path, exported(DEMO), SCENES[0], *flags)
    assert expected["detections"]
    assert client.post("/detect", content=PHOTO, params=options).json() == {**expected, "source": None}
    form = {"file": ("../straße.jpg", PHOTO)}
    assert client.post("/detect", files=form, params=options).json() == {**expected, "source": "../straße.jpg"}


def test_each_class_can_have_its_threshold(client):
    everything = client.post("/detect?conf=0.001", content=PHOTO).json()["detections"]
    name = everything[0]["name"]
    others = client.post(f"/detect?conf=0.001,{name}=1", content=PHOTO).json()["detections"]
    assert others == [found for found in everything if found["name"] != name] != []


@pytest.mark.parametrize(("layout", "field"), [("seg", "mask"), ("pose", "keypoints"), ("obb", "corners")])
def test_every_task_gives_its_record_as_openapi_describes_it(exported, tmp_path, layout, field):
    jsonschema = pytest.importorskip("jsonschema")
    model = exported(f"yolov8n-{layout}", "--imgsz", "128")
    expected = written_by_detect(tmp_path, model, SCENES[0], "--conf", "0", "--max-det", "5")
    with Detector(model, max_det=5) as detector, running(create_app(detector)) as client:
        answer = client.post("/detect?conf=0", content=PHOTO).json()
        components = client.get("/openapi.json").json()["components"]
    assert answer == {**expected, "source": None}
    assert field in answer["detections"][0]
    assert set(answer["detections"][0]) <= set(components["schemas"]["Detection"]["properties"])
    jsonschema.validate(answer, {"$ref": "#/components/schemas/Record", "components": components})


def test_many_clients_each_get_their_own_boxes(demo_model):
    photos = [path.read_bytes() for path in SCENES[:8]]
    bodies = [*photos, PHOTO[: len(PHOTO) // 2]] * 6
    with Detector(demo_model) as detector, running(create_app(detector)) as client:
        expected = {photo: detector(photo) for photo in photos}
        with ThreadPoolExecutor(32) as threads:
            responses = list(threads.map(lambda body: client.post("/detect", content=body), bodies))
    for body, response in zip(bodies, responses, strict=True):
        assert response.status_code == (200 if body in expected else 422)
        if body in expected:
            boxes = np.array([found["box"] for found in response.json()["detections"]])
            assert len(boxes) == len(expected[body]) > 0
            assert np.abs(boxes[:, None] - expected[body].xyxy).max(axis=2).min(axis=0).max() < 1


def test_a_large_form_stays_off_the_disk(client, monkeypatch):
    monkeypatch.setattr(tempfile, "_mkstemp_inner", lambda *_: pytest.fail("a temporary file was made"))
    file = io.BytesIO()
    Image.open(SCENES[0]).resize((1200, 900)).save(file, "BMP")
    answer = client.post("/detect", files={"file": ("large.bmp", file.getvalue())}).json()
    assert (answer["width"], answer["height"]) == (1200, 900)


@pytest.mark.parametrize(
    ("content_type", "before", "after", "name"),
    [
        ("multipart/form-data; boundary=b7", b'--b7\r\nContent-Disposition: form-data; name="file"', b"", None),
        (  # as .NET writes it
            'Multipart/Form-Data; charset=utf-8; boundary="b7"',
            b"--b7\r\nContent-Type: image/jpeg\r\nContent-Disposition: form-data; name=file; filename=a.jpg",
            b"\r\n",
            "a.jpg",
        ),
        (
            "multipart/form-data; boundary=b7",
            b'--b7\r\ncontent-disposition:form-data; filename="a; name=b.jpg"; name="file"\r\nA: b',
            b"\r\nAn epilogue",
            "a; name=b.jpg",
        ),
        pytest.param(
            "multipart/form-data; boundary=b7",
            b'A preamble\r\n--b7\r\nContent-Disposition: form-data; name="file"',
            b"",
            None,
            marks=pytest.mark.skipif(sys.version_info < (3, 11), reason="its python-multipart refuses a preamble"),
        ),
    ],
)
def test_a_form_gives_its_field_to_the_byte(content_type, before, after, name):
    content = b"\r\n\r\n--b\r\n" + PHOTO + b"--b7--\r\n"
    body = before + b"\r\n\r\n" + content + b"\r\n--b7--" + after
    assert file_in_form(body, content_type.encode()) == (content, name)


def test_requests_may_follow_each_other_without_waiting(client):
    length = f"Content-Length: {len(PHOTO)}"
    second = b"POST /detect HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: 3\r\n\r\nbad"
    with begun(client, length, body=PHOTO + second) as connection, connection.makefile("rb") as answers:
        assert re.findall(rb"HTTP/1.1 (\d+)", answers.read()) == [b"200", b"422"]


def test_an_offer_to_upgrade_to_http_2_is_passed_over(client):
    """Java's client makes it by default."""
    offer = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA"]
    with begun(client, f"Content-Length: {len(PHOTO)}", *offer, body=PHOTO) as connection:
        assert answer_on(connection) == (200, client.post("/detect", content=PHOTO).json())


@pytest.mark.parametrize("sent", [b"no HTTP\r\n\r\n", b"CONNECT / HTTP/1.1\r\n\r\n"])
def test_what_is_no_request_for_it_gets_400(client, sent):
    with socket.create_connection((client.base_url.host, client.base_url.port), PATIENCE) as connection:
        connection.sendall(sent)
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_body_in_chunks_or_under_any_type_is_taken(client):
    expected = client.post("/detect", content=PHOTO).json()
    assert client.post("/detect", content=iter([PHOTO[:999], PHOTO[999:]])).json() == expected
    as_curl_does = {"Content-Type": "application/x-www-form-urlencoded"}
    assert client.post("/detect", content=PHOTO, headers=as_curl_does).json() == expected


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({"content": b""}, 422, "empty"),
        ({"content": PHOTO[: len(PHOTO) // 2]}, 422, "truncated or damaged"),
        ({"content": PHOTO[:20]}, 422, "truncated or damaged"),
        ({"content": str(SCENES[0])}, 422, "not a JPEG"),
        ({"json": {"path": str(SCENES[0])}}, 422, "not a JPEG"),
        ({"files": {"file": (None, str(SCENES[0]))}}, 422, "not a JPEG"),
        ({"files": {"file": (str(SCENES[0]), b"")}}, 422, "empty"),
        ({"files": {"image": PHOTO}}, 400, "named `file`"),
        ({"files": [("file", PHOTO), ("file", PHOTO)]}, 400, "one image"),
        ({"files": {"file": PHOTO}, "data": {"conf": "0.5"}}, 400, "in the URL"),
        ({"content": PHOTO, "headers": {"Content-Type": "multipart/form-data"}}, 400, "malformed"),
        ({"content": PHOTO, "headers": {"Content-Type": "multipart/form-data; boundary=x"}}, 400, "form"),
        ({"content": PHOTO, "params": {"source": str(SCENES[0])}}, 400, "no option 'source'"),
        ({"content": PHOTO, "params": {"conf": "25"}}, 400, "conf"),
        ({"content": PHOTO, "params": {"conf": "nan"}}, 400, "conf"),
        ({"content": PHOTO, "params": {"conf": ""}}, 400, "conf"),
        ({"content": PHOTO, "params": {"conf": ["0.3", "0.4"]}}, 400, "conf"),
        ({"content": PHOTO, "params": {"classes": "unicorn"}}, 400, "no class 'unicorn'"),
    ],
)
def test_a_mistake_is_told_its_cause(client, request_, status, cause):
    response = client.post("/detect", **request_)
    assert response.status_code == status
    assert cause in response.json()["error"]
    assert client.get("/health").status_code == 200


def test_a_threshold_below_an_engines_own_is_refused(detector, monkeypatch):
    monkeypatch.setattr(detector, "spec", replace(detector.spec, tail="efficient"))
    with running(create_app(detector)) as client:
        assert client.get("/model").json()["lowest_conf"] == 0.25
        assert client.post("/detect?conf=0.25", content=PHOTO).status_code == 200
        response = client.post("/detect?conf=0.5,0=0.2", content=PHOTO)
    assert response.status_code == 400
    assert "exported with conf 0.25" in response.json()["error"]


def test_other_paths_and_methods(client):
    assert client.get("/samples/data.yaml").status_code == 404
    assert client.get("/detect").headers["allow"] == "POST"
    assert client.post("/model").status_code == 405
    assert client.head("/health").status_code == 200


def test_the_model_is_described(client, detector):
    model = client.get("/model").json()
    assert model["names"] == list(detector.names)
    assert (model["task"], model["height"], model["thresholds"]["conf"]) == ("detect", 256, 0.25)
    assert model["limits"]["max_megabytes"] == 32


def test_metrics_count_what_happened(client):
    before = metrics(client)
    for body in (PHOTO, PHOTO, b"no image"):
        client.post("/detect", content=body)
    client.post("/detect?iou=1", content=PHOTO)
    growth = {name: value - before[name] for name, value in metrics(client).items() if name.startswith("pipeline")}
    assert growth['pipeline_requests_total{status="200"}'] == 2
    assert growth['pipeline_requests_total{status="422"}'] == growth['pipeline_requests_total{status="400"}'] == 1
    assert growth["pipeline_errors_total"] == 2
    assert growth['pipeline_request_seconds_bucket{le="+Inf"}'] == growth["pipeline_request_seconds_count"] == 2
    assert growth["pipeline_request_seconds_sum"] > 0
    assert growth["pipeline_batch_size_count"] == growth["pipeline_batch_size_sum"] == 2


def test_it_can_be_mounted(detector):
    outer = Starlette()
    outer.mount("/vision", create_app(detector))
    with running(outer, ready_at="/vision/health") as client:
        assert client.post("/vision/detect", content=PHOTO).json()["detections"]
        assert client.get("/vision/openapi.json").json()["servers"] == [{"url": "/vision"}]
        assert client.get("/vision/model", headers={"Host": "other.test"}).status_code == 403


def test_openapi_is_valid(client):
    pytest.importorskip("openapi_spec_validator").validate(client.get("/openapi.json").json())
