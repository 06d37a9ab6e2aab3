import shutil

import pytest

from pipeline.job import JobOptions, run_job
from tests.support import DEMO, SCENES


@pytest.fixture
def detect(exported, tmp_path, monkeypatch):
    """detect(*sources, **options): a job with the demo model, in a folder whose `in` holds three pictures."""
    model = exported(DEMO)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for scene in SCENES[:3]:
        shutil.copy(scene, "in")

    def run(*sources, observer=None, stream=None, **options):
        return run_job(JobOptions(sources, **{"model": model} | options), observer=observer, stream=stream)

    return run
