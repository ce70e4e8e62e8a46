# Every target sets up what it needs in $(VENV). PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
PY := $(VENV)/bin/python
BUILD_INPUTS := pyproject.toml hatch_build.py $(wildcard stages/kernels/c/*.[ch])

.PHONY: run test lint asan soak soak-cameras bench clean
.PRECIOUS: $(VENV)/.has-%

run: $(VENV)/.has-examples
	$(PY) examples/video_to_tensors.py --overwrite $${VIDEO:+"$$VIDEO"}

test: $(VENV)/.has-test
	$(PY) -m pytest -q

lint: $(VENV)/.has-test $(VENV)/.has-dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy --strict
	$(VENV)/bin/lint-imports --no-cache

# Python itself is not built with the sanitizer, so its runtime is preloaded. Needs gcc.
asan: $(VENV)/.has-test $(VENV)/.has-dev
	mkdir -p build
	CC=gcc $(PY) hatch_build.py build/kernels-asan.so -g -Wall -Wextra -Werror \
		-fsanitize=address,undefined -fno-sanitize-recover=all
	LD_PRELOAD=$$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		$(PY) -m pytest -q --capture=sys --kernel-library=build/kernels-asan.so \
		tests/stages/kernels tests/stages/test_resize.py tests/stages/test_mlu_resize.py

soak: $(VENV)/.has-test
	$(PY) -m pytest -q tests/flow/test_random_graphs.py --graphs=10000

soak-cameras: $(VENV)/.has-test
	PYTHONPATH=. $(PY) benchmarks/cameras.py "$${VIDEO:?give an H.264 file as VIDEO=...}"

bench: $(VENV)/.has-bench
	$(PY) benchmarks/main_job.py "$${VIDEO:?give an MP4 file as VIDEO=...}"
	$(PY) benchmarks/engine.py
	$(PY) benchmarks/planning.py "$$VIDEO"

clean:
	rm -rf $(VENV) build dist out stages/kernels/c/*.so

$(VENV)/.has-%: $(BUILD_INPUTS) | $(PY)
	$(PY) -m pip install --quiet --editable ".[$*]"
	touch $@

$(PY):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
