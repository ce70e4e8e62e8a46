import pytest

from tests.stages.prompting.support import write_videos


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    return write_videos(tmp_path_factory.mktemp("prompting"))
