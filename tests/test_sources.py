import errno
import os

import cv2
import pytest

from pipeline import Failure
from pipeline.sources import find
from tests.images.forms import saved, scene, write_all

NAMES = ("b.jpg", "a.PNG", "a[1].jpg", "a1.jpg", "clip.mp4", "notes.txt", "._b.jpg", ".git/c.jpg", "s [2]/deep/c.jpg")
VISIBLE = ["in/a.PNG", "in/a1.jpg", "in/a[1].jpg", "in/b.jpg", "in/clip.mp4", "in/s [2]/deep/c.jpg"]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_all(tmp_path / "in", dict.fromkeys(NAMES, b""))


def test_a_folder_is_read_recursively_by_name_and_the_rest_is_counted():
    listing = find(["in"])
    assert listing.inputs == VISIBLE
    assert listing.passed_over == {"hidden file": 2, "other file": 1}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("in/a[1].jpg", ["in/a[1].jpg"]),
        ("in/a[12].jpg", ["in/a1.jpg"]),
        ("in/*.jpg", ["in/a1.jpg", "in/a[1].jpg", "in/b.jpg"]),
        ("**/[bc].jpg", ["in/b.jpg", "in/s [2]/deep/c.jpg"]),
        ("in/s [2]/*/*.jpg", ["in/s [2]/deep/c.jpg"]),
        ("i?", VISIBLE),
        ("in/**", VISIBLE),
        ("in/._*", ["in/._b.jpg"]),
        ("in/notes.txt", ["in/notes.txt"]),
        ("missing.jpg", ["missing.jpg"]),
    ],
)
def test_names_and_globs(source, expected, tmp_path):
    assert find([source]).inputs == expected
    assert find([tmp_path / source]).inputs == [f"{tmp_path}/{path}" for path in expected]


def test_a_glob_without_a_match_is_a_failure_in_its_place():
    first, second = find(["in/*.gif", "in/b.jpg"]).inputs
    assert isinstance(first, Failure) and first.source == "in/*.gif" and second == "in/b.jpg"


def test_symlink_loops_end_and_broken_links_are_inputs(tmp_path):
    for link, target in {"in/s [2]/up": "..", "in/self": "self", "in/z.jpg": "nowhere"}.items():
        (tmp_path / link).symlink_to(target)
    assert find(["in"]).inputs == [*VISIBLE, "in/z.jpg"]
    assert find(["in/**/c.jpg"]).inputs == ["in/s [2]/deep/c.jpg"]


def test_a_link_to_a_folder_does_not_rename_that_folders_files(tmp_path):
    (tmp_path / "in/latest").symlink_to("s [2]")
    assert find(["in"]).inputs == VISIBLE


def test_a_file_named_by_a_number_is_no_webcam(tmp_path):
    (tmp_path / "0").write_bytes(b"\xff\xd8\xff")
    (tmp_path / "1").write_bytes(b"text")
    assert find(["0", "?"]).inputs == ["./0", "./0"]


def test_a_glob_follows_links_to_folders_elsewhere(tmp_path):
    write_all(tmp_path, {"disk/d.jpg": b""})
    (tmp_path / "in/linked").symlink_to("../disk")
    assert find(["in/**/d.jpg"]).inputs == ["in/linked/d.jpg"]


@pytest.mark.parametrize("source", ["in", "in/**/*.jpg", "in/*/deep/c.jpg"])
def test_an_unreadable_folder_is_a_failure(source, monkeypatch):
    def scandir(folder, real=os.scandir):  # permissions would not stop root
        if folder.endswith("deep"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        last = find([source]).inputs[-1]
    assert last.source == "in/s [2]/deep" and "Permission denied" in last.error


def test_files_without_a_known_suffix_are_told_by_their_content(tmp_path):
    pytest.importorskip("av")
    video = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (128, 96))
    video.write(scene())
    video.release()
    files = {"photo": saved(scene(), "JPEG"), "camera.001": (tmp_path / "clip.avi").read_bytes(), "readme": b"text"}
    write_all(tmp_path / "odd", files)
    os.mkfifo("odd/pipe")
    assert find(["odd"]).inputs == ["odd/camera.001", "odd/photo"]
    assert find(["odd"], videos=False).inputs == ["odd/photo"]
