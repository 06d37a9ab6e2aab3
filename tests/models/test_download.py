import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from pipeline.cli import main
from pipeline.errors import PipelineError
from pipeline.models import download
from tests import seeded

WEIGHTS = Path("weights")


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.body)))
        self.end_headers()
        self.wfile.write(self.server.body[: self.server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.body, server.status, server.cut = seeded.classic_checkpoint(tmp_path).read_bytes(), 200, None
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(download, "HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("yolo11n.pt", "/ultralytics/assets/releases/download/v8.4.0/yolo11n.pt"),
        ("yolov5nu", "/ultralytics/assets/releases/download/v8.4.0/yolov5nu.pt"),
        ("yolov5n-seg.pt", "/ultralytics/yolov5/releases/download/v7.0/yolov5n-seg.pt"),
        ("weights/yolov5s6.pt", "/ultralytics/yolov5/releases/download/v7.0/yolov5s6.pt"),
        ("yolov7-tiny.pt", "/WongKinYiu/yolov7/releases/download/v0.1/yolov7-tiny.pt"),
    ],
)
def test_a_published_name_is_fetched_once(server, name, address):
    for _ in range(2):
        assert download.locate(Path(name), WEIGHTS) == WEIGHTS / Path(address).name
    assert server.asked == [address]
    assert [file.read_bytes() for file in WEIGHTS.iterdir()] == [server.body]


def test_export_by_name():
    assert main(["export", "yolov5n.pt"]) == 0
    assert sorted(file.name for file in WEIGHTS.glob("yolo*")) == ["yolov5n.onnx", "yolov5n.pt"]


@pytest.mark.parametrize("fault", [{"status": 404}, {"cut": 5000}, {"body": b"<html>Please log in</html>"}])
def test_a_failed_download_leaves_nothing_and_says_where_the_file_goes(server, fault):
    vars(server).update(fault)
    with pytest.raises(PipelineError, match=r"save it as /.*weights/yolo11n\.pt"):
        download.locate(Path("yolo11n.pt"), WEIGHTS)
    assert not list(WEIGHTS.glob("*"))


def test_offline(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(PipelineError, match=r"Get http.*yolo11n\.pt some other way and save it as"):
        download.locate(Path("yolo11n.pt"), WEIGHTS)


@pytest.mark.parametrize("name", ["best.pt", "runs/train/yolo11n.pt", "yolo11n.onnx"])
def test_other_missing_files_are_not_fetched(server, name):
    with pytest.raises(PipelineError, match="does not exist"):
        download.locate(Path(name), WEIGHTS)
    assert not server.asked
