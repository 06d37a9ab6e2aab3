"""The manual's examples, taken from its pages and run on stand-ins, and the links between the pages."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from PIL import Image

from pipeline.cli import main
from pipeline.gpu.device import gpu_count
from pipeline.models import download
from scripts import make_pictures
from tests.support import DEMO, ROOT, SCENES, cli

README = ROOT / "README.md"
GUIDE = ROOT / "docs" / "guide.md"  # its steps build on each other, so it has a test of its own
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PAGES = [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]  # only their links are checked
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
    r"(pip|docker) ": "installs the package, which tests/test_wheel.py covers",
    r"^curl ": "needs a running server, which tests/serve covers",
}


def blocks(language):
    pages = [page for page in PAGES if page != GUIDE]
    return [(page, text) for page in pages for kind, text in FENCE.findall(page.read_text()) if kind == language]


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
        Path("data.yaml").write_text("path: samples\n" + Path("samples/data.yaml").read_text())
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


def run_commands(text):
    for words in commands(without_engines(text)):
        if matches(NOT_RUN, words):
            assert not words[0].startswith("scripts/") or os.access(ROOT / words[0], os.X_OK)
        elif matches(PARSED_ONLY, words):
            with pytest.MonkeyPatch.context() as patch:
                assert_parses(words, patch)
        else:
            assert words[:3] == ["python", "-m", "pipeline"], "list it in NOT_RUN, with the reason"
            assert run(*words[3:]) == 0, shlex.join(words)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("folder")
@each("sh")
def test_commands(text):
    run_commands(text)


def execute(text):
    if "localhost:8000" in text:
        pytest.skip("needs a running server: tests/serve/test_manual.py runs it")
    assert not matches(PARSED_ONLY, [text]), "a Python example may use only local files"
    exec(compile(text, "example", "exec"), {})


def execute_on_cpu(text):
    """Where there is a GPU, hide it in another process: a checkpoint's engine would take minutes to build."""
    if not gpu_count() or '.pt"' not in text:
        execute(without_engines(text))
        return
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", without_engines(text)], env=environment, check=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("folder")
@each("python")
def test_python(text):
    execute_on_cpu(text)


@pytest.mark.filterwarnings("ignore")
def test_the_guide_from_start_to_end(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(shutil.copytree(ROOT / "samples", tmp_path / "user"))
    shutil.copy(DEMO, "best.pt")
    for language, text in FENCE.findall(GUIDE.read_text()):
        if language == "sh":
            run_commands(text)
        elif language == "python":
            execute_on_cpu(text)
        else:
            assert text in capfd.readouterr().out


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("folder")
def test_our_side_of_the_table_beside_ultralytics():
    section = README.read_text().split("## Coming from Ultralytics")[1].split("\n## ")[0]
    cells = [row.split("|")[2] for row in section.splitlines() if row.startswith("|")]
    calls = re.findall("`(.*?)`", " ".join(cells))
    shell = [f"python -m {call}" for call in calls if call.startswith("pipeline ")]
    python = [re.sub(r".*\.stream\(.*", r"list(\g<0>)", call) for call in calls if not call.startswith("pipeline ")]
    assert shell and python
    run_commands("\n".join(shell))
    execute_on_cpu(
        "\n".join(["from pipeline import Detector", "image = 'images/street.jpg'", *python, "detector.close()"])
    )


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
    from pipeline.evaluation.reading import read_dataset

    shutil.copytree("photos", "images/val")
    Path("images/val/street.txt").write_text("1 0.5 0.5 0.2 0.2")
    Path("data.yaml").write_text(text)
    dataset = read_dataset(Path("data.yaml"), None, None)
    assert list(dataset.categories.values()) == yaml.safe_load(text)["names"]
    assert len(dataset.labels()) == 1


def test_no_block_escapes_these_tests():
    languages = {kind for page in PAGES for kind, _ in FENCE.findall(page.read_text())}
    assert languages == {"sh", "python", "json", "yaml", "text", ""}  # the last two hold output, or are not run


def test_links_lead_to_pages_and_headings():
    def prose(page):
        return FENCE.sub("", page.read_text())

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pages = PAGES + OTHER_PAGES
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))]
    broken = []
    in_readme = {README}
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        if page == README:
            in_readme.add(target)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert not broken
    assert in_readme >= set(pages)


def drawn_bars(svg):
    """The label, figure and length of each bar."""
    groups = ElementTree.fromstring(svg).findall("{*}g")
    return [(label.text, figure.text, float(bar.get("width"))) for label, bar, figure in groups]


def test_the_chart_shows_the_table_of_speeds():
    bars = make_pictures.read_bars(make_pictures.PERFORMANCE.read_text())
    stored = (make_pictures.PICTURES / "speed.svg").read_text()
    assert stored == make_pictures.chart(bars), "run: python -m scripts.make_pictures"


def test_a_chart_has_the_rows_of_the_first_table_to_scale():
    page = """
| before | 1 |

## A folder of JPEGs

Some words.

| | images/s | ratio |
|---|---|---|
| [theirs](#method), R&D | 500 | 1 |
| **`detect`** | **2,000** | 4 |

| after | 3 |
"""
    longest = make_pictures.LONGEST_BAR
    bars = drawn_bars(make_pictures.chart(make_pictures.read_bars(page)))
    assert bars == [("theirs, R&D", "500", longest / 4), ("detect", "2,000", longest)]
