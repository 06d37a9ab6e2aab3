"""The manual's examples, taken from its pages and run on stand-ins, and the links between the pages."""

import argparse
import json
import os
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from pipeline.cli import main
from pipeline.gpu.device import gpu_count
from pipeline.models import download
from tests.support import DEMO, ROOT, SCENES, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

# These are given to the real parser, and never run.
PARSED_ONLY = {
    r"\w://": "needs a stream or an object store",
    r"\bdetect\b.*(?<!--stride)(?<!--batch)(?<!--max-det)(?<!--bit-depth) \d+( |$)|/dev/video": "needs a webcam",
    r"pipeline serve\b": "runs until it is stopped",
    r"--ray\b": "needs a cluster",
    r"--device[ =](all|\d)": "needs GPUs",
    r"\bbuild .*--(triton|plugin)\b": "needs an engine, and so a GPU",
    r"\bexport (ssd|d0)\.onnx": "needs a whole SSD or EfficientDet, which tests/export/foreign exports",
    r"-m scripts\.benchmark\b": "needs a GPU, and takes minutes",
}
# These are no commands of the package.
NOT_RUN = {
    r"scripts/(demo|test)\b|\. \.venv/bin/activate$": "makes or enters the environment that the tests run in",
    r"tritonserver ": "is another program",
    r"(pip|docker) ": "installs the package, which tests/test_install.py covers",
    r"^curl ": "needs a running server, which tests/serve covers",
}


def blocks(language):
    return [(page, text) for page in PAGES for kind, text in FENCE.findall(page.read_text()) if kind == language]


def commands(text):
    return [words for line in text.replace("\\\n", " ").splitlines() if (words := shlex.split(line, comments=True))]


def each(language):
    found = blocks(language)
    return pytest.mark.parametrize("text", [text for _, text in found], ids=[page.stem for page, _ in found])


def matches(patterns, words):
    return any(re.search(pattern, " ".join(words)) for pattern in patterns)


def without_engines(text):
    """Without a GPU, an engine's name stands for the ONNX file."""
    return re.sub(r"(?<!-o )(?<!\S)(\S+)\.engine\b", r"\1.onnx", text)


def run(*words):
    """In this process, which spares importing torch again, unless there is a GPU that must be hidden."""
    if not gpu_count():
        return main(list(map(str, words)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return cli(*words, capture_output=False).returncode


def write_coco(folder):
    """The samples as a dataset laid out like COCO's."""
    images, labels = [], []
    for number, path in enumerate(sorted(shutil.copytree("images", folder / "val2017").glob("scene*"))):
        images.append({"id": number, "file_name": path.name})
        for category, *box in np.loadtxt(f"samples/labels/{path.stem}.txt", ndmin=2):
            centre, size = np.reshape(box, (2, 2)) * Image.open(path).size
            labels.append({"image_id": number, "category_id": int(category), "bbox": [*centre - size / 2, *size]})
    names = yaml.safe_load(Path("samples/data.yaml").read_text())["names"]
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    (folder / "annotations").mkdir()
    dataset = {"images": images, "annotations": labels, "categories": categories}
    (folder / "annotations" / "instances_val2017.json").write_text(json.dumps(dataset))


def write_foreign_models():
    from tests.export.foreign import graphs

    yolox, offsets, boxes = graphs.X(), graphs.Offsets(), graphs.V8()
    graphs.Body.__init__(yolox, 4, 1, 80, inputs=12)  # as many classes as COCO
    graphs.save(yolox, "yolox_nano.onnx")
    paddle = graphs.Paddle()
    graphs.save(paddle, "ppyoloe.onnx", function=paddle.predict)
    graphs.save(offsets, "ssdlite.onnx")
    np.save("anchors.npy", graphs.corners(offsets.anchors).numpy())
    graphs.save(boxes, "other.onnx", function=lambda x: boxes(x).transpose(1, 2).split([4, 3], 2))


def write_inputs(images):
    from tests.video import clips

    shutil.copytree(ROOT / "samples", "samples")
    Path("images").mkdir()
    for image in images:
        shutil.copy(image, "images")
    shutil.copy(images[0], "images/street.jpg")
    for name in ("clip.mp4", "a.mp4", "b.mkv"):
        clips.write(name, 6)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder with the demo model and its samples under the names that the examples use."""
    folder, checkpoint = tmp_path_factory.mktemp("stand-ins"), ROOT / "weights" / "demo.pt"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_inputs(sorted((ROOT / "samples" / "images").iterdir())[:8])
        for name in ("photos", "my-images"):
            shutil.copytree("images", name)
        shutil.copy("samples/data.yaml", ".")
        write_coco(Path("coco"))
        write_foreign_models()
        Path("weights").mkdir()
        for name in ("best", "weights/demo", "weights/yolo11n", "weights/yolov8n"):
            shutil.copy(checkpoint, f"{name}.pt")
            assert run("export", f"{name}.pt") == 0
        assert run("build", "weights/yolov8n.onnx", "--int8") == 0
    return folder


@pytest.fixture
def folder(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "user"))
    monkeypatch.setattr(download, "_download", lambda url, _: pytest.fail(f"{url} needs a stand-in"))


def assert_parses(words, monkeypatch):
    if words[2] == "pipeline":
        monkeypatch.setattr(import_module(f"pipeline.cli.{words[3]}"), "run", lambda _: 0)
        assert main(words[3:]) == 0
        return

    class Parsed(Exception):
        pass

    def parse_and_stop(parser, parse=argparse.ArgumentParser.parse_args):
        raise Parsed(parse(parser, words[3:]))

    script = import_module(words[2])
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(Parsed) as stopped:
        script.main()
    assert set(stopped.value.args[0].sections) <= set(script.SECTIONS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("folder")
@each("sh")
def test_commands(text):
    for words in commands(without_engines(text)):
        if matches(NOT_RUN, words):
            assert not words[0].startswith("scripts/") or os.access(ROOT / words[0], os.X_OK)
        elif matches(PARSED_ONLY, words):
            with pytest.MonkeyPatch.context() as patch:
                assert_parses(words, patch)
        else:
            assert words[:3] == ["python", "-m", "pipeline"], "list it in NOT_RUN, with the reason"
            assert run(*words[3:]) == 0, shlex.join(words)


def execute(text):
    if "localhost:8000" in text:
        pytest.skip("needs a running server: tests/serve/test_manual.py runs it")
    assert not matches(PARSED_ONLY, [text]), "a Python example may use only local files"
    exec(compile(text, "example", "exec"), {})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("folder")
@each("python")
def test_python(text):
    execute(without_engines(text))


@pytest.mark.gpu
@each("python")
def test_python_on_an_engine(text, exported, tuned, tmp_path, monkeypatch):
    if "export_model" in text or "build_engine" in text or '.pt"' in text:
        pytest.skip("makes its own engine, which other tests cover")
    if "to_supervision" in text:
        pytest.importorskip("supervision")
    engine = tuned(exported(DEMO))
    monkeypatch.chdir(tmp_path)
    write_inputs(SCENES[:2])
    text, count = re.subn(r'"weights/\w+\.(engine|onnx)"', lambda _: repr(str(engine)), text)
    if not count:
        pytest.skip("names no model")
    execute(text)


@pytest.mark.usefixtures("folder")
@each("json")
def test_records_have_the_fields_that_detect_writes(text):
    Path("images/empty.jpg").touch()
    assert run("detect", "images/empty.jpg", "images/street.jpg", "--out", "results.jsonl") == 1

    def fields(record):
        return tuple(record), tuple(record.get("detections", [{}])[0])

    written = {fields(json.loads(line)) for line in Path("results.jsonl").read_text().splitlines()}
    assert {fields(json.loads(line)) for line in text.splitlines()} <= written


@pytest.mark.usefixtures("folder")
@each("yaml")
def test_datasets_are_read(text):
    from pipeline.evaluation.evaluate import read_dataset

    shutil.copytree("photos", "images/val")
    Path("images/val/street.txt").write_text("1 0.5 0.5 0.2 0.2")
    Path("data.yaml").write_text(text)
    dataset = read_dataset(Path("data.yaml"), None, None)
    assert list(dataset.categories.values()) == yaml.safe_load(text)["names"]
    assert len(dataset.labels()) == 1


def test_no_block_escapes_these_tests():
    languages = {kind for page in PAGES for kind, _ in FENCE.findall(page.read_text())}
    assert languages == {"sh", "python", "json", "yaml", ""}  # the last holds output


def test_links_lead_to_pages_and_headings():
    def prose(page):
        return FENCE.sub("", page.read_text())

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))]
    broken, reached = [], {PAGES[0]}
    for page, link in links:
        name, _, anchor = link.partition("#")
        reached.add(target := (page.parent / name).resolve() if name else page)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert not broken
    assert reached >= set(PAGES)
