import importlib.util
import re

import pytest

from tests.examples.test_programs import example


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
def test_the_classifier_learns_the_direction_of_motion(tmp_path):
    result = example("train_clips.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    # Labels that ignored the flips would leave left and right to chance, which allows only 75%.
    for figure in "held-out accuracy", "played backwards":
        assert int(re.search(rf"{figure}: (\d+)%", result.stdout)[1]) >= 90
