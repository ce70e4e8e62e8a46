import pytest

from stages.media.io._transfer import Patience
from tests.stages.media.io.support import write_noise
from tests.support.clips import write_moving


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """A short MP4 with its index at the end."""
    return write_moving(tmp_path_factory.mktemp("clips") / "h264.mp4", frames=40)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """An MP4 of about 20 MB, with its index at the end."""
    return write_noise(tmp_path_factory.mktemp("large") / "large.mp4", frames=500)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Record the waits between tries, and make none."""
    waits = []

    def sleep(patience, seconds):
        waits.append(seconds)
        return True

    monkeypatch.setattr(Patience, "_sleep", sleep)
    return waits
