import pytest

for library in ("starlette", "uvicorn", "httptools", "prometheus_client", "python_multipart", "httpx"):
    pytest.importorskip(library)

from pipeline import Detector  # noqa: E402
from pipeline.serve import create_app  # noqa: E402
from pipeline.serve.options import KEY_VARIABLE  # noqa: E402
from tests.serve.servers import running  # noqa: E402
from tests.support import DEMO  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def no_key():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(KEY_VARIABLE, raising=False)
        yield


@pytest.fixture(scope="module")
def detector(exported):
    with Detector(exported(DEMO)) as detector:
        yield detector


@pytest.fixture(scope="module")
def client(detector):
    """A client of the demo model, served with all defaults."""
    with running(create_app(detector)) as client:
        yield client
