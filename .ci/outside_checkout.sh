# Sourced by the scripts that test a wheel. It moves to a folder that has the tests but not the
# packages, so that only the installed wheel can be imported.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/tests"
git -C "$(dirname "$0")/.." archive HEAD tests examples docs README.md pyproject.toml | tar -x -C "$scratch/tests"
cd "$scratch/tests"
unset PYTHONPATH PYTEST_ADDOPTS

TEST_TOOLS=(pytest pytest-timeout pillow trio)
# The main job, the reader, the sinks and the kernels.
WHEEL_TESTS=(
    tests/stages/decode/test_decode.py
)
