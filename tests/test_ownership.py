"""Only what we wrote and nobody has changed is replaced unasked, and an input never."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.errors import PipelineError
from pipeline.ownership import MANIFEST, Entry, ManifestWriter, check_replaceable, read_manifest, record_written


def written(folder):
    return set(read_manifest(folder))


def ours(path, text="ours"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    record_written(path)
    return path


def test_our_file_is_replaceable_until_somebody_changes_it(tmp_path):
    path = ours(tmp_path / "a.json")
    check_replaceable(path, overwrite=False)
    before = path.stat()
    path.write_text("mine")  # the same size and time
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(PipelineError, match=r"has been changed.*overwrite=True"):
        check_replaceable(path, overwrite=False, is_ours=lambda _: True)
    check_replaceable(path, overwrite=True)


def test_an_unlisted_file_needs_overwrite_or_somebody_to_vouch_for_it(tmp_path):
    path = tmp_path / "instances.json"
    path.write_text("[]")
    for vouch in (None, lambda _: False):
        with pytest.raises(PipelineError, match="no record"):
            check_replaceable(path, overwrite=False, is_ours=vouch)
    check_replaceable(path, overwrite=False, is_ours=lambda given: given == path)
    check_replaceable(path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_never_replaceable(tmp_path, link):
    source = ours(tmp_path / "best.onnx")
    link(source, tmp_path / "other")
    for path, given in ((source, source), (tmp_path / "other", source), (source, tmp_path / "other")):
        with pytest.raises(PipelineError, match="overwrite the input"):
            check_replaceable(path, overwrite=True, inputs=["missing", given])


def test_special_empty_and_missing_files_pass_and_folders_do_not(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    for path in ("/dev/null", "/dev/stdout", tmp_path / "pipe"):
        check_replaceable(path, overwrite=False)
        record_written(path)
    check_replaceable(tmp_path / "empty", overwrite=False)
    check_replaceable(tmp_path / "new" / "file", overwrite=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "pipe"]
    with pytest.raises(PipelineError, match="is a folder"):
        check_replaceable(tmp_path, overwrite=True)
    with pytest.raises(PipelineError, match="empty is a file"):
        check_replaceable(tmp_path / "empty" / "new" / "file", overwrite=True)


def test_a_copy_of_the_folder_is_still_ours(tmp_path):
    name = os.fsdecode(b"new\nline \xff.txt")
    ours(tmp_path / "a" / name)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    check_replaceable(tmp_path / "b" / name, overwrite=False)
    assert written(tmp_path / "b") == {name}


def test_format_1_opens_and_vouches_for_no_content(tmp_path):
    (tmp_path / MANIFEST).write_bytes(b"format 1\0a.txt\0sub/b.jpg")
    (tmp_path / "a.txt").write_text("corrected")
    assert written(tmp_path) == {"a.txt", "sub/b.jpg"}
    ours(tmp_path / "c.txt")
    assert written(tmp_path) == {"a.txt", "sub/b.jpg", "c.txt"}
    with pytest.raises(PipelineError, match="no checksum"):
        check_replaceable(tmp_path / "a.txt", overwrite=False)


def test_a_manifest_torn_anywhere_loses_only_what_was_torn(tmp_path):
    ours(tmp_path / "a")
    whole = (tmp_path / MANIFEST).read_bytes()
    for length in range(len(whole)):
        (tmp_path / MANIFEST).write_bytes(whole[:length])
        ours(tmp_path / "b")
        assert written(tmp_path) == {"b"}


def test_writers_at_once_lose_nothing_and_the_manifest_stays_small(tmp_path):
    def write(number):
        for version in range(30):
            ours(tmp_path / str(number), str(version))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(6)))
    for number in range(6):
        check_replaceable(tmp_path / str(number), overwrite=False)
    ours(tmp_path / "0")
    assert (tmp_path / MANIFEST).read_bytes().count(b"\n") < 32


def test_a_manifest_has_no_say_outside_its_folder(tmp_path):
    with ManifestWriter(tmp_path) as manifest:
        manifest.add(map(Entry, ["../a.txt", "/a.txt", "b/../../a.txt", "..a/b..txt"]))
    assert written(tmp_path) == {"..a/b..txt"}
