"""The names of labels, drawings and COCO images."""

import ntpath
import types

from pipeline.outputs import folders


def test_output_names_mirror_the_inputs_and_never_collide():
    files = ["a.jpg", "a.png", "a.bmp", "a.bmp.jpg", "A.JPG", "x/a.jpg", "classes.jpg", "v.mkv", "n" * 251 + ".bmp"]
    relative = folders.InputNames(["in"], [f"in/{name}" for name in files]).relative
    assert list(relative.values()) == files
    drawings = folders.drawing_names(relative)
    labels = folders.label_names(relative, ["classes.txt"])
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
    names = folders.InputNames([], ["../up.jpg", "in/b.jpg", "rtsp://me:secret@127.0.0.1/../a"]).relative
    assert len(names) == 3 and not any(word in name for name in names.values() for word in ("..", "secret"))
    assert folders.image_ids({"s": "val/000139.jpg", "t": "cat.jpg"}) == {"s": 139, "t": "cat"}


def test_urls_that_differ_in_a_hidden_parameter_get_different_names():
    urls = [f"http://127.0.0.1/{'long' * length}?id={number}" for number in (1, 2) for length in (1, 99)]
    relative = folders.InputNames(urls, urls).relative
    for names in (folders.drawing_names(relative), folders.label_names(relative, []), folders.image_ids(relative)):
        assert len(set(names.values())) == 4


def test_inputs_on_two_windows_drives_get_a_folder_for_each(monkeypatch):
    monkeypatch.setattr(folders, "os", types.SimpleNamespace(path=ntpath, sep="\\"))
    paths = ["C:\\in\\a.jpg", "D:\\in\\a.jpg", "\\\\nas\\share\\a.jpg"]
    assert list(folders.InputNames([], paths).relative.values()) == [
        "C\\in\\a.jpg",
        "D\\in\\a.jpg",
        "nas\\share\\a.jpg",
    ]
    assert list(folders.InputNames([], paths[:1]).relative.values()) == ["a.jpg"]
    assert folders.path_from("C:\\labels", "D:\\in") == "D:\\in"


def test_a_class_cannot_lead_out_of_the_folder_of_crops():
    assert folders.class_folders(["..", "a/b", "A_b", "/", "собака"]) == ["__", "a_b", "A_b-2", "_", "собака"]
