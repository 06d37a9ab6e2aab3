import json

import pytest

from pipeline.cli import main
from tests.support import DEMO


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main(["eval", *map(str, words)]) == status
        out, run.err = capsys.readouterr()
        if status == 2:
            return run.err
        return json.loads(out) if "--json" in words else out

    return run


@pytest.fixture(scope="module")
def demo(exported):
    return exported(DEMO)
