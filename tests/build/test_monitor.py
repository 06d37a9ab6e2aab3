"""Progress and Ctrl-C, with the real builder of TensorRT-RTX. It reports its phases as TensorRT 10 and 11 do."""

import gc
import re
import threading
import time

import pytest

from pipeline.build import monitor
from pipeline.build.builder import Settings, build_plan
from pipeline.build.monitor import BuilderInterrupted, BuildMonitor
from pipeline.gpu import trt
from pipeline.graph.shapes import profile_for
from tests.build.simulation import candidates
from tests.support import DEMO


@pytest.fixture
def build(exported, api, tmp_path, monkeypatch):
    """build(after_layer): a build that calls `after_layer(monitor)` on the builder's thread."""
    model, spec = candidates(exported(DEMO, "--nms", "runtime"))
    step_complete = BuildMonitor.step_complete

    def run(after_layer):
        def spy(self, phase, step):
            goes_on = step_complete(self, phase, step)
            if phase == "Timing graph nodes":
                after_layer(self)
            return goes_on

        monkeypatch.setattr(BuildMonitor, "step_complete", spy)
        settings = Settings(timing_cache=tmp_path / "timings")
        return build_plan(model, spec, profile_for(model, spec, 2, {}), settings, None)

    return run


def test_the_layers_are_counted_to_their_end(build, monkeypatch):
    report_phases = trt.report_phases
    monkeypatch.setattr(trt, "report_phases", lambda *given: (report_phases(*given), gc.collect())[0])
    lines = []
    assert build(lambda watching: lines.append(watching.status(75)))
    counts = [re.fullmatch(r"Still building after 1:15: (\d+) of (\d+) layers .*", line).groups() for line in lines]
    assert len(counts) > 1
    assert counts == [(str(done), str(len(counts))) for done in range(1, len(counts) + 1)]


def test_ctrl_c_stops_the_builder_after_a_layer_and_keeps_the_timings(build, tmp_path, monkeypatch):
    first_layer = threading.Event()
    layers = []

    def interrupt(*_):
        first_layer.wait(60)
        raise KeyboardInterrupt

    def wait_for_ctrl_c(watching):
        layers.append(watching)
        first_layer.set()
        while not watching.is_stopping:
            time.sleep(0.01)

    monkeypatch.setattr(monitor, "wait", interrupt)
    with pytest.raises(BuilderInterrupted):
        build(wait_for_ctrl_c)
    assert len(layers) == 2
    assert (tmp_path / "timings").stat().st_size > 4


def test_the_time_left_follows_the_pace_so_far_and_no_stop_falls_within_a_layer(monkeypatch):
    watching = BuildMonitor()
    monkeypatch.setattr(monitor, "time", type("Clock", (), {"monotonic": iter([100, 160]).__next__}))
    watching.phase_start("Timing graph nodes", 50)
    assert watching.status(5) == "Still building after 0:05"
    assert watching.step_complete("Timing graph nodes", 19)
    assert watching.status(65).endswith("20 of 50 layers are timed, and the rest take about 1:30")
    watching.is_stopping = True
    assert watching.step_complete("Measuring tactic time", 0)
    assert not watching.step_complete("Timing graph nodes", 20)
