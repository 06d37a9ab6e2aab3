"""The benchmark of cameras must match each record with the frame that was sent. No figure is held against a speed."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import DEMO, ROOT
from tests.video.clips import write

cameras = pytest.importorskip("scripts.benchmarks.cameras")


def test_it_counts_dropped_frames_and_latency_across_an_outage(monkeypatch):
    monkeypatch.setattr(cameras, "_SETTLING_SECONDS", 2)
    camera = cameras.Camera([], fps=1, cut_every=None, seed=0)
    camera.visits = [cameras.Visit([0, 1, 2, 3, 4, 5]), cameras.Visit([20, 21, 22, 23, 24])]
    camera.cuts = 1
    for now, record in (
        (2.25, {"frame": 2, "time": 2}),
        (3.25, {"frame": 3, "time": 3}),
        (9, {"error": "lost", "events": [{"event": "lost", "time": 5}]}),
        (21.9, {"frame": 7, "time": 21, "events": [{"event": "back"}]}),
        (23.25, {"frame": 9, "time": 23}),
    ):
        monkeypatch.setattr(cameras, "time", SimpleNamespace(monotonic=lambda now=now: now))
        camera.note(record)
    figures = cameras._summary([camera], until=30)
    assert (figures["frames"], figures["share_dropped"], figures["p99_ms"]) == (5, 0.4, 250)
    assert (figures["losses"], figures["returns"], figures["watched_at_the_end"]) == (1, 1, 1)


def test_detect_watches_all_its_cameras(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    pictures = cameras.encode(Path(write(tmp_path / "a.mp4", 10)), fps=5)
    both = [cameras.Camera(pictures, 5, None, seed) for seed in range(2)]
    assert asyncio.run(cameras.watch(exported(DEMO), both, seconds=0))["watched_at_the_end"] == 2
