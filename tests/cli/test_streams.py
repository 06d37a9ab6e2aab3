"""Commands whose standard streams are closed or full, as services and scripts may start them."""

import json
import subprocess
import sys

import pytest

from tests.support import DEMO, ROOT, SCENES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a shell and /dev/full")
SAMPLES = ROOT / "samples"


@pytest.fixture
def run(exported, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    model = exported(DEMO)

    def run(redirections, *words):
        shell = ["sh", "-c", f'exec "$@" {redirections}', "sh", sys.executable, "-m", "pipeline"]
        return subprocess.run([*shell, *words, model], cwd=ROOT, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("closed", ["2>&-", "<&- >&- 2>&-"])
def test_a_job_with_an_output_file_needs_no_stream(run, tmp_path, closed):
    empty = tmp_path / "empty.jpg"
    empty.touch()
    out = tmp_path / "out.jsonl"
    assert run(closed, "detect", empty, SCENES[0], "--out", out, "--model").returncode == 1
    failed, found = map(json.loads, out.read_text().splitlines())
    assert "empty" in failed["error"] and found["detections"]


@pytest.mark.parametrize(
    ("redirection", "words", "cause"),
    [
        (">&-", ["detect", SAMPLES / "images", "--model"], "stdout: Bad file descriptor"),
        (">&-", ["eval", "--data", SAMPLES / "data.yaml", "--json", "--model"], "stdout: Bad file descriptor"),
        (">/dev/full", ["eval", "--data", SAMPLES / "data.yaml", "--model"], "No space left on device"),
        (">/dev/full", ["inspect"], "stdout: No space left on device"),
    ],
)
def test_results_that_cannot_be_printed_fail_the_command_with_one_message(run, redirection, words, cause):
    done = run(redirection, *words)
    last = done.stderr.splitlines()[-1]
    assert done.returncode == 2 and last.startswith("error: ") and last.endswith(cause)
    assert done.stderr.lower().count("error") == 1
