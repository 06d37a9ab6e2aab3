"""The manual's clients, against a running server."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

from tests.support import ROOT, SCENES

ADDRESS = "http://localhost:8000"


@pytest.fixture
def examples(client, tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    shutil.copy(SCENES[0], tmp_path / "images" / "street.jpg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")

    def in_language(language):
        blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / "serve.md").read_text(), re.DOTALL)
        return [block.replace(ADDRESS, str(client.base_url)) for block in blocks if ADDRESS in block]

    return in_language


def test_the_python_client(examples, detector, capsys):
    (example,) = examples("python")
    exec(example, {})
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == list(detector(SCENES[0], conf=0.4).class_name) != []


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
def test_the_curl_lines(examples):
    (example,) = examples("sh")
    for line in example.splitlines():
        assert json.loads(subprocess.check_output(shlex.split(line)))["detections"]
