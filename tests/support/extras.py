import importlib.util

import pytest


def require(module):
    """Skip the test if `module` is absent. Only a subprocess needs it, so it is not imported."""
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")
