"""Which model a command takes. Engines are four bytes with a true sidecar."""

import itertools
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline import PipelineError
from pipeline.cli import main
from pipeline.files import sha256
from pipeline.graph import onnxfile
from pipeline.models import discover
from pipeline.models.discover import fp16_twin, model_for
from pipeline.spec import Origin, sidecar_path
from tests.support import DEMO, fake_engine

PHOTOS = ["images/"]
SAMPLES = ["samples/images"]


class Project:
    """Writes what the commands would, each file a second after the last."""

    def __init__(self, graph):
        self._graph = graph
        self._clock = itertools.count(1)

    def touch(self, path):
        now = next(self._clock)
        os.utime(path, (now, now))
        return Path(path)

    def train(self, name, content=None):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content or os.urandom(16))
        return self.touch(name)

    def export(self, checkpoint, name=None, **fields):
        model, spec = onnxfile.load(self._graph)
        path = Path(name or checkpoint.with_suffix(".onnx"))
        onnxfile.save(model, replace(spec, origin=Origin(checkpoint.name, sha256(checkpoint)), **fields), path)
        return self.touch(path)

    def foreign(self, name):
        """An ONNX file from another tool, which differs from all earlier ones."""
        model, _ = onnxfile.load(self._graph)
        del model.metadata_props[:]
        model.doc_string = str(next(self._clock))
        return self.train(name, model.SerializeToString())

    def calibrate(self, checkpoint, graph, name=None):
        name = name or graph.with_suffix(".int8.onnx")
        return self.export(checkpoint, name, quantized_from=Origin(graph.name, sha256(graph)))

    def build(self, graph, name=None, **fields):
        return self.touch(fake_engine(Path(name or graph.with_suffix(".engine")), graph, **fields))

    def all_three(self, name, content=None):
        checkpoint = self.train(name, content)
        graph = self.export(checkpoint)
        return checkpoint, graph, self.build(graph)


@pytest.fixture
def project(exported, tmp_path, monkeypatch):
    """A clone after the demo, on a machine with a GPU."""
    project = Project(exported(DEMO))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(discover, "gpu_count", lambda: 1)
    project.all_three("weights/demo.pt", DEMO.read_bytes())
    Path("samples/images").mkdir(parents=True)
    return project


def refusal(verb, given=None, **arguments):
    with pytest.raises(PipelineError) as raised:
        model_for(verb, given and Path(given), **arguments)
    return str(raised.value)


def defaults():
    return model_for("export", None), model_for("build", None), model_for("detect", None, inputs=PHOTOS)


def test_each_command_takes_the_newest_file_that_fits(project):
    project.all_three("weights/old.pt")
    checkpoint, graph, engine = project.all_three("weights/new.pt")
    assert defaults() == (checkpoint, graph, engine)
    assert model_for("detect", None, "cpu", PHOTOS) == graph
    assert model_for("detect", None, inputs=SAMPLES) == engine
    project.touch(graph)  # exported again, with the same result
    assert model_for("detect", None, inputs=PHOTOS) == engine
    calibrated = project.calibrate(checkpoint, graph)
    assert defaults() == (checkpoint, graph, calibrated)


def test_the_demo_comes_last_however_new_it_is(project):
    own = project.all_three("weights/own.pt")
    demo = project.all_three("weights/demo.pt", DEMO.read_bytes())
    project.build(project.export(demo[0], "weights/shapes.onnx"))
    assert defaults() == own


def test_a_fresh_clone_exports_builds_and_times_the_demo_and_says_so(project, caplog):
    taken = [model_for(verb, None).name for verb in ("export", "build", "bench")]
    assert taken == ["demo.pt", "demo.onnx", "demo.engine"]
    assert caplog.text.count("is the demo model") == 3


@pytest.mark.parametrize("inputs", [SAMPLES, ["samples"], ["./samples/data.yaml"], ["samples/images/*.jpg"]])
def test_the_demo_is_taken_for_the_samples(project, inputs):
    assert model_for("detect", None, inputs=inputs) == Path("weights/demo.engine")
    assert model_for("eval", None, "cpu", [Path(inputs[0]).absolute()]) == Path("weights/demo.onnx")


@pytest.mark.parametrize("device", ["auto", "cpu"])
@pytest.mark.parametrize(
    "inputs", [PHOTOS, [], SAMPLES + PHOTOS, ["samples/../images"], ["samples2"], ["other/samples"], ["."], ["0"]]
)
def test_the_demo_is_taken_for_nothing_else(project, inputs, device):
    assert "only the demo model" in refusal("detect", device=device, inputs=inputs)


@pytest.mark.parametrize("folder", [".", "runs/detect/train/weights", "runs/train/exp/weights", "runs/mine/weights"])
@pytest.mark.parametrize("earlier", [False, True], ids=["after the demo", "after another model"])
def test_a_model_exported_elsewhere_stops_the_bare_commands(project, folder, earlier):
    if earlier:
        project.all_three("weights/yolo11n.pt")
    checkpoint = project.train(Path(folder, "best.pt"))
    project.train(Path(folder, "last.pt"))
    if not earlier:
        assert refusal("export").endswith(f"python -m pipeline export {checkpoint}")
    graph = project.export(checkpoint)
    assert refusal("build").endswith(f"python -m pipeline build {graph}")
    assert refusal("detect", inputs=PHOTOS).endswith(repr(str(graph)))
    engine = project.build(graph)
    assert refusal("detect", inputs=PHOTOS).endswith(repr(str(engine)))


def test_files_elsewhere_that_are_older_damaged_or_the_same_network_stop_nothing(project):
    project.all_three("runs/detect/train/weights/best.pt")
    own = project.all_three("weights/own.pt")
    project.build(own[1], "deployed.engine")
    project.export(Path("weights/demo.pt"), "shapes.onnx")
    project.train("cut.onnx")
    assert defaults() == own


def test_a_checkpoint_that_was_not_exported_is_not_passed_over_for_the_demo(project):
    project.train("weights/own.pt")
    assert refusal("build").endswith("export weights/own.pt")
    assert model_for("detect", None, inputs=PHOTOS) == Path("weights/own.pt")


def test_nor_is_another_tool_s_onnx_file(project):
    theirs = project.foreign("weights/own.onnx")
    assert refusal("build").endswith("export weights/own.onnx")
    assert model_for("detect", None, inputs=PHOTOS) == theirs
    checkpoint = project.train("weights/own.pt")
    project.touch(theirs)
    assert model_for("detect", None, inputs=PHOTOS) == checkpoint


@pytest.mark.parametrize("name", ["weights/new.pt", "weights/new.onnx"])
def test_a_newer_model_that_was_not_exported_is_pointed_out(project, caplog, name):
    checkpoint, _, engine = project.all_three("weights/best.pt")
    project.touch(checkpoint)  # as after a copy of the folder
    project.train("weights/last.pt")
    project.touch("weights/demo.pt")
    assert model_for("detect", None, inputs=PHOTOS) == engine
    assert "warning" not in caplog.text
    (project.train if name.endswith(".pt") else project.foreign)(name)
    assert model_for("detect", None, inputs=PHOTOS) == engine
    assert f"{name} is newer than your last export. To use it instead, add: model='{name}'" in caplog.text


def test_the_demo_needs_no_export_for_the_samples(project):
    for made in ("demo.onnx", "demo.engine"):
        Path("weights", made).unlink()
    assert model_for("detect", None, inputs=SAMPLES) == model_for("bench", None) == Path("weights/demo.pt")
    assert "only the demo model" in refusal("detect", inputs=PHOTOS)


def renewal(message):
    return re.search(r"as before: (.*)", message)[1].replace("python -m pipeline ", "")


@pytest.mark.parametrize("named", [False, True])
def test_a_stale_model_stops_the_command_until_it_is_renewed(project, named):
    def stop(verb, path, **arguments):
        return renewal(refusal(verb, path if named else None, inputs=PHOTOS, **arguments))

    project.all_three("weights/other.pt")
    checkpoint, graph, engine = project.all_three("weights/best.pt")
    export, build = f"export {checkpoint}", f"build {graph} -o {engine} --fp16 --batch 32"
    project.train(checkpoint)
    assert stop("build", graph) == stop("detect", graph, device="cpu") == export
    assert stop("detect", engine) == f"{export} && {build}"
    project.export(checkpoint)
    assert model_for("build", None) == graph
    assert stop("detect", engine) == build
    project.train(checkpoint)
    assert stop("detect", engine) == f"{export} && {build}"
    project.build(project.export(checkpoint))
    assert model_for("detect", engine if named else None, inputs=PHOTOS) == engine


def test_calibrated_models_are_renewed_from_the_float_one(project):
    checkpoint, graph, _ = project.all_three("weights/best.pt")
    calibrated = project.calibrate(checkpoint, graph)
    engine = project.build(calibrated, precision="int8")
    project.export(checkpoint, names=("other",) * 4)
    assert renewal(refusal("detect", calibrated)) == f"build {graph} -o {calibrated} --int8"
    assert renewal(refusal("detect", engine)) == f"build {graph} -o {engine} --int8 --batch 32"


@pytest.mark.parametrize("place", ["weights/v1.engine", "weights/best.v1.engine", "samples/best.engine"])
def test_an_old_model_can_be_kept_on_purpose(project, place):
    checkpoint, _, engine = project.all_three("weights/best.pt")
    project.export(project.train(checkpoint))
    assert "another name, along with best.engine.json" in refusal("detect", engine)
    sidecar_path(engine).rename(sidecar_path(Path(place)))
    assert model_for("detect", engine.rename(place)) == Path(place)


def test_a_file_that_took_over_its_source_s_name_outdates_nothing(project):
    theirs = project.foreign("theirs/best.onnx")
    graph = project.export(theirs, "weights/best.onnx")
    Path("int8").mkdir()
    calibrated = project.calibrate(theirs, graph, "int8/best.onnx")
    engine = project.build(graph)
    assert model_for("detect", None, inputs=PHOTOS) == engine
    for model in (graph, engine, project.calibrate(theirs, graph), project.export(theirs, "weights/best.e2e.onnx")):
        assert model_for("detect", model) == model
    assert model_for("detect", calibrated) == calibrated

    project.export(project.foreign(theirs), graph)
    assert "out of date" in refusal("detect", engine)


def test_a_renamed_model_is_stale_all_the_same_unless_it_is_named(project):
    graph = project.export(project.train("weights/best.pt"), "weights/v1.onnx")
    project.train("weights/best.pt")
    message = refusal("detect", inputs=PHOTOS)
    assert renewal(message) == f"export weights/best.pt -o {graph}" and "name it in the command" in message


def test_the_renewal_command_works(project, capsys):
    checkpoint = project.train("weights/my best.pt")
    graph = project.export(checkpoint)
    shutil.copyfile(DEMO, checkpoint)
    assert main(["build"]) == 2
    assert main(shlex.split(renewal(capsys.readouterr().err))) == 0
    assert model_for("build", None) == graph


def test_a_damaged_model_is_not_passed_over_for_an_older_one(project):
    checkpoint, graph, _ = own = project.all_three("weights/own.pt")
    damaged = project.train("weights/new.onnx", graph.read_bytes()[:1000])
    assert "new.onnx is damaged" in refusal("build") and "new.onnx is damaged" in refusal("detect", inputs=PHOTOS)
    assert model_for("export", None) == checkpoint
    os.utime(damaged, (0, 0))
    assert defaults() == own


def test_without_any_model_the_next_step_is_named(project):
    shutil.rmtree("weights")
    assert refusal("export").endswith("export yolo11n.pt")
    assert refusal("build").endswith("export") and refusal("detect", inputs=SAMPLES).endswith("model='yolo11n.pt'")


def test_an_int8_engine_finds_only_its_true_twin(project):
    checkpoint, graph, engine = project.all_three("weights/own.pt")
    assert fp16_twin(project.build(graph, "weights/a.engine", precision="int8")) == engine
    assert fp16_twin(project.build(project.calibrate(checkpoint, graph), precision="int8")) == engine
    assert fp16_twin(project.build(graph, "weights/b.engine", precision="int8", opt_level=0)) is None
    assert fp16_twin(project.build(graph, "weights/c.engine", precision="int8", portable=True)) is None
    assert fp16_twin(engine) is None
    Path("weights/b.engine.json").write_text("{")
    assert fp16_twin(Path("weights/a.engine")) == engine
