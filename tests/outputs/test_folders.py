import pytest

from pipeline import PipelineError
from pipeline.outputs import folders
from pipeline.sources import find
from tests.images.forms import write_all

NAMES = ("b.jpg", "a.PNG", "a[1].jpg", "a1.jpg", "clip.mp4", "notes.txt", "._b.jpg", ".git/c.jpg", "s [2]/deep/c.jpg")
VISIBLE = ["in/a.PNG", "in/a1.jpg", "in/a[1].jpg", "in/b.jpg", "in/clip.mp4", "in/s [2]/deep/c.jpg"]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_all(tmp_path / "in", dict.fromkeys(NAMES, b""))


def test_drawings_are_input_only_when_there_is_nothing_else(tmp_path):
    folders.claim(tmp_path / "in/out", ["sub/b.jpg"], [], "--draw")
    write_all(tmp_path, {"in/out/sub/b.jpg": b""})
    assert find(["in"]).inputs == VISIBLE
    assert find(["in/**/b.jpg"]).inputs == find(["in/b.jpg", "in/out"]).inputs == ["in/b.jpg"]
    assert find(["in/out"]).inputs == ["in/out/sub/b.jpg"]


def test_output_names_mirror_the_inputs_and_never_collide():
    files = ["a.jpg", "a.png", "a.bmp", "a.bmp.jpg", "A.JPG", "x/a.jpg", "classes.jpg", "v.mkv", "n" * 251 + ".bmp"]
    relative = folders.relative_names(["in"], [f"in/{name}" for name in files])
    assert list(relative.values()) == files
    drawings, labels = folders.drawing_names(relative), folders.label_names(relative, ["classes.txt"])
    assert list(drawings.values())[:-1] == [
        *("a.jpg", "a.png", "a.bmp.jpg", "a.bmp-2.jpg", "A-2.JPG", "x/a.jpg", "classes.jpg", "v.mkv.mp4")
    ]
    assert (labels["in/a.png"], labels["in/x/a.jpg"], labels["in/classes.jpg"]) == (
        "a.png.txt",
        "x/a.txt",
        "classes-2.txt",
    )
    for names in (drawings, labels):
        assert len({name.lower() for name in names.values()}) == len(files) and max(map(len, names.values())) < 255
    assert len(set(folders.image_ids(relative).values())) == len(files)


def test_output_names_stay_inside_their_folder():
    names = folders.relative_names([], ["../up.jpg", "in/b.jpg", "rtsp://me:secret@127.0.0.1/../a"])
    assert len(names) == 3 and not any(word in name for name in names.values() for word in ("..", "secret"))
    assert folders.image_ids({"s": "val/000139.jpg", "t": "cat.jpg"}) == {"s": 139, "t": "cat"}


def test_only_our_own_outputs_are_ever_replaced(tmp_path):
    with pytest.raises(PipelineError, match="not ours"):
        folders.claim(tmp_path / "in", ["b.jpg"], [], "--draw")
    folders.claim(tmp_path / "out", ["b.jpg"], ["in/b.jpg"], "--draw")
    write_all(tmp_path, {"out/b.jpg": b""})
    folders.claim(tmp_path / "out", ["b.jpg"], ["in/b.jpg"], "--draw")
    (tmp_path / "alias").symlink_to("out")
    with pytest.raises(PipelineError, match="overwrite the input"):
        folders.claim(tmp_path / "out", ["b.jpg"], ["alias/b.jpg"], "--draw")
