import pytest

from tests.stages.reader.support import whole_read, work  # noqa: F401
from tests.support.clips import write_moving


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """100 frames at 25 a second, with a keyframe every 12."""
    return write_moving(tmp_path_factory.mktemp("clips") / "h264.mp4")


@pytest.fixture(scope="session")
def whole(clip):
    return whole_read(clip)
