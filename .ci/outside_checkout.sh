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
    --wheel -m "not slow"
    tests/stages/decode/test_{decode,without_gil}.py
    tests/stages/media/io/test_sources.py::test_any_legal_name
    tests/stages/media/io/test_sources.py::test_bytes_files_and_file_urls_serve_many_runs
    tests/stages/resize/test_fusion.py
    tests/stages/reader/test_{audio,frames,probe}.py
    tests/stages/sinks/test_{append,npy_and_callback,results_and_pictures,segments}.py
    tests/stages/sinks/test_resume.py::test_killed_runs_on_several_videos_add_up_to_one
    tests/stages/kernels
)
