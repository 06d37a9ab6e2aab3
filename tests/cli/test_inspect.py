import pytest

from pipeline.cli import main
from pipeline.spec import Verification
from tests.support import DEMO, fake_engine


@pytest.mark.parametrize(
    ("verification", "row"),
    [
        (None, "no. Build it again"),
        (Verification("default", 8, 40, 39, 1234.5), "39 of 40 objects match the ONNX graph's in 8 images; 1,234 im"),
        (Verification("default", 8, 0, 0, 10), "found no objects in 8 images; 10 images/s\n"),
        (Verification("without rewrites", 8, 4, 4, 10), "built in a safer form: without rewrites"),
    ],
)
def test_inspect_shows_an_engines_verification(verification, row, exported, tmp_path, capsys):
    engine = fake_engine(tmp_path / "demo.engine", exported(DEMO), verification=verification)
    assert main(["inspect", str(engine)]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines(keepends=True) if line.startswith("verified")]
    assert row in line
