"""Inputs from a list."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from pipeline.job.file_list import FileList
from tests.job.support import FORMATS, files, interrupt, records, refused
from tests.support import DEMO, SCENES, started

NAMES = [f"in/{scene.name}" for scene in SCENES[:3]]


@pytest.mark.parametrize(
    "text",
    ["{}\n{}\n{}", "\ufeff{}\r\n{}\r\n\r\n{}\r\n", "{}\r{}\r{}\r", "\ufeff\"{}\"\r\n'{}'\n  {} \t\n"],
)
def test_a_list_as_users_save_it_gives_the_records_of_the_folder(detect, text):
    Path("list.txt").write_bytes(text.format(*NAMES).encode())
    detect("in", out="wanted")
    detect(files_from="list.txt", out="out")
    assert files("out") == files("wanted")


def test_a_line_is_one_files_name_and_never_a_glob_a_folder_or_a_webcam(detect):
    odd = ["'a.jpg'", "b[1].jpg", "c.jpg ", "7"]
    for name in odd:
        shutil.copy(SCENES[0], name)
    Path("list.txt").write_text("\n".join([*odd, "in", "in/*.jpg", "0"]))
    entries = list(FileList(Path("list.txt")))
    assert entries[:4] == [*odd[:3], "./7"]
    assert [entry.source for entry in entries[4:] if entry.error] == ["in", "in/*.jpg", "0"]


def test_paths_may_start_at_the_lists_folder(detect):
    Path("in/train.txt").write_text("./gone.jpg\n./scene01.jpg\nscene02.jpg\n")
    assert detect(files_from="in/train.txt", out="out").failed == 1
    assert [record["source"] for record in records("out")[1:]] == NAMES[1:]


@pytest.mark.parametrize(("content", "cause"), [(b"\r\n", "the list is empty"), ("a.jpg".encode("utf-16"), "UTF-8")])
@pytest.mark.parametrize("name", ["jsonl", "yolo"])
def test_a_list_that_is_of_no_use_is_refused(detect, content, cause, name):
    Path("list.txt").write_bytes(content)
    with refused(cause):
        detect(files_from="list.txt", out="out", format=name)


@FORMATS
def test_a_list_resumes(detect, name):
    Path("list.txt").write_text("\n".join(NAMES))
    detect("in", out="clean", format=name)
    interrupt(detect, 1, files_from="list.txt", out="out", format=name)
    assert detect(files_from="list.txt", out="out", format=name, resume=True).images == 2
    assert files("out") == files("clean")


def test_each_result_comes_while_stdin_is_still_open(exported):
    with started("detect", "--files-from", "-", "--model", exported(DEMO), stdin=subprocess.PIPE) as job:
        for group in (SCENES[:1], SCENES[1:4], SCENES[:1] * 2):
            print(*group, sep="\n", file=job.stdin, flush=True)
            assert [json.loads(job.stdout.readline())["source"] for _ in group] == list(map(str, group))
        job.terminate()
        assert job.wait(60) == 130
