"""Writing and resuming a results file, with made-up results."""

import json
import os
import random
from pathlib import Path

import pytest

from pipeline import Failure, PipelineError
from pipeline.outputs.journal import journal_path
from pipeline.outputs.results_file import ResultsFile
from pipeline.outputs.resume import Progress
from pipeline.ownership import MANIFEST
from tests.outputs.made_up import found, make_format

OUT = Path("out/results")
OUTAGE = "cannot read it (Input/output error)"
FORMATS = pytest.mark.parametrize("name", ["jsonl", "csv", "coco"])


def video(source, *frames, **more):
    return [found(source, frame=number, time=number / 10, **more) for number in frames]


# The results of each input.
JOB = [
    [found("a.jpg", 2)],
    [found("none.jpg", 0, truncated=True)],
    video("v.mp4", 0, 2, 4),
    video("v.mp4", 0, 2, 4, 6, truncated=True),
    [Failure("bad.jpg", "why")],
    [*video("cut.mp4", 0), Failure("cut.mp4", "it ends early")],
    [found("a.jpg", 2)],
    [found("caf\udce9.jpg")],
]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for results in JOB:
        Path(results[0].source).touch()


def write(name, job=JOB, resume=False, out=OUT):
    """Returns how many inputs there were to do."""
    sources = [results[0].source for results in job]
    output_format = make_format(name, out, paths=sources)
    with ResultsFile(output_format, {"format": name}, live=False) as file:
        progress = file.recover(sources, [], overwrite=False) if resume else Progress(sources)
        output_format.prepare(progress)
        remaining = not_done(job, progress.remaining)
        file.begin()
        for results in remaining:
            for result in results:
                file.write(result)
    return len(remaining)


def not_done(job, sources):
    """Of an input that is named twice, it is the second that remains."""
    left = list(sources)
    remaining = []
    for results in reversed(job):
        if left and results[0].source == left[-1]:
            left.pop()
            remaining.insert(0, results)
    return remaining


def contents(folder=OUT.parent):
    return {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.startswith(".")}


@FORMATS
def test_a_job_cut_off_anywhere_resumes_to_the_same_bytes(name):
    chance = random.Random(0)
    write(name)
    whole = contents()
    journal = journal_path(OUT).read_bytes()
    if name == "coco":
        assert len(json.loads(whole["results"])) == 13 and whole["results.errors.jsonl"].count(b"\n") == 7
    left = {write(name, resume=True)}
    for _ in range(150):
        (OUT.parent / MANIFEST).unlink()
        os.truncate(OUT, chance.randrange(len(whole["results"]) + 1))
        os.truncate(journal_path(OUT), chance.randint(journal.index(b"\n") + 1, len(journal)))
        left.add(write(name, resume=True))
        assert contents() == whole and journal_path(OUT).read_bytes() == journal
    assert left >= {0, 2, 3, 5, 6, 7, 8}


def with_outages(chance):
    """A job in which some inputs fail for the time being, the same without failures, and the order after a retry."""
    good = [JOB[index] for index in (0, 1, 3, 4, 5, 7)]
    chance.shuffle(good)
    struck = chance.sample([results for results in good if not results[-1].error], chance.randint(1, 3))
    broken = [[*results[:-1], Failure(results[0].source, OUTAGE)] if results in struck else results for results in good]
    return broken, good, sorted(good, key=lambda results: results in struck)


@FORMATS
@pytest.mark.parametrize("seed", range(12))
def test_errors_that_may_pass_are_retried_and_leave_no_trace(name, seed):
    broken, good, reordered = with_outages(random.Random(seed))
    write(name, broken)
    assert write(name, good, resume=True) == str(broken).count(OUTAGE)
    write(name, reordered, out=Path("clean/results"))
    assert contents() == contents(Path("clean"))
    assert write(name, good, resume=True) == 0
    assert contents() == contents(Path("clean"))


@FORMATS
@pytest.mark.parametrize("renames", [0, 1])
def test_a_crash_while_errors_are_taken_out_loses_nothing(name, renames, monkeypatch):
    broken, good, reordered = with_outages(random.Random(0))
    write(name, broken)
    allowed = [Path.replace] * renames
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(Path, "replace", lambda *paths: allowed.pop()(*paths))
        write(name, good, resume=True)
    write(name, good, resume=True)
    write(name, reordered, out=Path("clean/results"))
    assert contents() == contents(Path("clean")) and not list(OUT.parent.glob(".*.part"))


@pytest.mark.parametrize("name", ["jsonl", "csv"])
def test_damaged_files_are_resumed_or_refused_with_a_message(name):
    chance = random.Random(1)
    write(name)
    (OUT.parent / MANIFEST).unlink()
    whole = {file: file.read_bytes() for file in (OUT, journal_path(OUT))}
    refused = 0
    for _ in range(200):
        file = chance.choice(list(whole))
        at = chance.randrange(len(whole[file]))
        junk = chance.choice([b"\0" * 9, b"\n[]\n", b"\xff", b"-", b"9", b'\n{"source":"a","frame":[],"end":"x"}\n'])
        file.write_bytes(whole[file][:at] + junk + whole[file][at:])
        try:
            write(name, resume=True)
        except PipelineError as error:
            assert "cannot resume" in str(error)
            refused += 1
        (OUT.parent / MANIFEST).unlink(missing_ok=True)
        for file, data in whole.items():
            file.write_bytes(data)
    assert refused > 50


@pytest.mark.parametrize("edit", [lambda text: text + b"mine\r\n", lambda text: text.replace(b"70.33", b"70", 1)])
def test_an_edited_table_is_not_resumed(edit):
    write("csv")
    edited = edit(OUT.read_bytes())
    OUT.write_bytes(edited)
    with pytest.raises(PipelineError, match=r"has been (changed|edited)"):
        write("csv", resume=True)
    assert OUT.read_bytes() == edited


def test_two_jobs_cannot_write_one_file():
    with ResultsFile(make_format("jsonl", OUT), {"format": "jsonl"}, live=True) as first:
        first.begin()
        first.write(found())
        with pytest.raises(PipelineError, match="another job"):
            write("jsonl")
    assert json.loads(OUT.read_text())["source"] == "a.jpg"
