# Every target sets up what it needs in $(VENV). PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
PEERS ?= $(CURDIR)/build/peers
TORCHCODEC ?= $(CURDIR)/build/torchcodec
NELUX ?= $(CURDIR)/build/nelux
PY := $(VENV)/bin/python
BUILD_INPUTS := pyproject.toml hatch_build.py $(wildcard stages/kernels/c/*.[ch])

.PHONY: run test test-slow test-full test-torch test-models lint docs dist asan fuzz fuzz-neon soak soak-cameras bench bench-models bench-corpus race race-reading race-training race-prompting race-writing race-shots bench-idle bench-cascade clean
.PRECIOUS: $(VENV)/.has-%

run: $(VENV)/.has-examples
	$(PY) examples/video_to_tensors.py --overwrite $${VIDEO:+"$$VIDEO"}

PYTEST := $(PY) -m pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal
test: $(VENV)/.has-test
	$(PYTEST) -m "not slow"

# Clusters, browsers, cameras and whole examples.
test-slow: $(VENV)/.has-test $(VENV)/.has-track
	$(PYTEST) -m slow

# Both of those, with every case of the sweeps, and every case on both event loops.
test-full: $(VENV)/.has-test $(VENV)/.has-track
	$(PYTEST) --full

# MKL starts its threads at its first use, which the leak check would blame on that test.
test-torch: $(VENV)/.has-test-torch
	MKL_NUM_THREADS=1 OMP_NUM_THREADS=1 $(PYTEST) tests/examples/test_train_clips.py tests/stages/corpus/test_clip_dataset.py \
		tests/stages/corpus/test_torch.py \
		tests/stages/prompting/test_against_transformers.py \
		tests/stages/sinks/test_with_torch.py \
		tests/stages/resize/test_following_sizes.py tests/stages/transform/test_augment.py

# Fetches real models from Hugging Face, and exports them once.
test-models: $(VENV)/.has-test $(VENV)/.has-export
	$(PY) -m pytest -q tests/test_real_models.py --real-models --timeout=900

lint: $(VENV)/.has-test $(VENV)/.has-dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy --strict
	$(VENV)/bin/lint-imports --no-cache

# The API reference goes to build/reference. A warning fails the build.
docs: $(VENV)/.has-docs
	$(PY) -m mkdocs build

# The sdist and a wheel for each platform go to dist/. Needs Linux.
dist: $(VENV)/.has-dist
	$(PY) scripts/dist.py

# Python itself is not built with the sanitizer, so its runtime is preloaded. Needs gcc.
asan: $(VENV)/.has-test $(VENV)/.has-dev
	mkdir -p build
	CC=gcc $(PY) hatch_build.py build/kernels-asan.so -g -Wall -Wextra -Werror \
		-fsanitize=address,undefined -fno-sanitize-recover=all
	LD_PRELOAD=$$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		$(PY) -m pytest -q --capture=sys --kernel-library=build/kernels-asan.so \
		tests/stages/kernels tests/stages/resize/test_resize.py tests/stages/resize/test_mlu.py \
		tests/stages/media/codec/test_direct.py

# Needs gcc; for ARM, aarch64-linux-gnu-gcc and qemu-user.
ROUNDS ?= 10000
FUZZ := -std=c11 -O1 -g -ffp-contract=off -Wall -Wextra -Werror -fsanitize=address,undefined \
	-fno-sanitize-recover=all tests/c/fuzz.c stages/kernels/c/*.c
fuzz:
	mkdir -p build
	gcc $(FUZZ) -o build/fuzz
	ASAN_OPTIONS=detect_leaks=0 build/fuzz $(ROUNDS)

fuzz-neon:
	mkdir -p build
	aarch64-linux-gnu-gcc $(FUZZ) -o build/fuzz-neon
	ASAN_OPTIONS=detect_leaks=0 qemu-aarch64 -L /usr/aarch64-linux-gnu build/fuzz-neon $$(($(ROUNDS) / 5))

soak: $(VENV)/.has-test
	$(PY) -m pytest -q tests/flow/test_random_graphs.py --graphs=10000

soak-cameras: $(VENV)/.has-test
	PYTHONPATH=. $(PY) benchmarks/cameras.py "$${VIDEO:?give an H.264 file as VIDEO=...}"

bench: $(VENV)/.has-bench $(VENV)/.has-test
	$(PY) benchmarks/main_job.py "$${VIDEO:?give an MP4 file as VIDEO=...}"
	$(PY) benchmarks/lean.py "$$VIDEO"
	$(PY) benchmarks/kernel_speed.py "$$VIDEO"
	$(PY) benchmarks/deep.py "$$VIDEO"
	$(PY) benchmarks/engine.py
	$(PY) benchmarks/statistics_cost.py "$$VIDEO"
	$(PY) benchmarks/planning.py "$$VIDEO"

bench-models: $(VENV)/.has-bench $(VENV)/.has-test $(VENV)/.has-export
	PYTHONPATH=.:examples $(PY) benchmarks/models.py $${VIDEOS:?give MP4 files as VIDEOS=...}

bench-corpus: $(VENV)/.has-bench $(VENV)/.has-ray
	$(PY) -m pip install --quiet decord
	PYTHONPATH=. $(PY) benchmarks/corpus.py $${VIDEOS:?give MP4 files as VIDEOS=...}

race: $(VENV)/.has-bench $(PEERS)/.complete $(TORCHCODEC)/.complete $(NELUX)/.complete
	mkdir -p out
	$(PY) benchmarks/race/race.py $${VIDEOS:?give MP4 files as VIDEOS=...} --peers $(PEERS) \
		--torchcodec $(TORCHCODEC) --nelux $(NELUX) --clips build/clips --out out/race.json
	$(PY) benchmarks/race/report.py out/race.json --chart out/race.svg

race-reading: $(VENV)/.has-bench $(TORCHCODEC)/.complete
	$(PY) benchmarks/race/reading.py "$${VIDEO:?give a 1080p H.264 file as VIDEO=...}" --peers $(TORCHCODEC)

race-training: $(VENV)/.has-bench $(VENV)/.has-torch $(PEERS)/.complete $(TORCHCODEC)/.complete
	$(PY) benchmarks/race/training.py "$${VIDEO:?give a 1080p H.264 file as VIDEO=...}" \
		--torchcodec $(TORCHCODEC) --decord $(PEERS) --clips build/clips

race-prompting: $(VENV)/.has-bench $(TORCHCODEC)/.complete
	$(PY) benchmarks/race/prompting.py $${VIDEOS:?give MP4 files as VIDEOS=...} --peers $(TORCHCODEC)

race-writing: $(VENV)/.has-bench $(TORCHCODEC)/.complete
	$(PY) benchmarks/writing.py $${VIDEOS:?give MP4 files as VIDEOS=...} --torchcodec $(TORCHCODEC)

race-shots: $(VENV)/.has-bench $(VENV)/.has-test $(VENV)/.has-ray
	PYTHONPATH=. $(PY) benchmarks/shots.py $${VIDEOS:?give MP4 files as VIDEOS=...} \
		--splice $${SHOTS:?give videos of one shot each as SHOTS=...}
	PYTHONPATH=$(CURDIR) $(PY) benchmarks/curation.py $$SHOTS

bench-cascade: $(VENV)/.has-bench $(VENV)/.has-test
	$(PY) benchmarks/cascade.py $${VIDEOS:?give MP4 files as VIDEOS=...}

bench-idle: $(VENV)/.has-test
	PYTHONPATH=. $(PY) benchmarks/idle_cameras.py

# torchcodec 1.0 is only on PyPI, and needs FFmpeg's shared libraries beside it.
$(TORCHCODEC)/.complete:
	micromamba create -q -y -p $(TORCHCODEC) -c conda-forge python=3.11 ffmpeg pip
	$(TORCHCODEC)/bin/pip install --quiet numpy torch torchvision 'torchcodec>=1.0' 'transformers>=5.27'
	touch $@

# nelux needs Python 3.13 and the torch that it was built for. It is under the AGPL, so it stays out
# of our own environment.
$(NELUX)/.complete:
	micromamba create -q -y -p $(NELUX) -c conda-forge python=3.13 pip
	$(NELUX)/bin/pip install --quiet numpy 'torch==2.14.*' nelux
	touch $@

# SPDL needs FFmpeg's shared libraries, and the ffmpeg program is a peer itself.
$(PEERS)/.complete:
	micromamba create -q -y -p $(PEERS) -c conda-forge python=3.11 'pytorch=*=cpu*' ffmpeg pip
	$(PEERS)/bin/pip install --quiet av opencv-python-headless decord spdl
	touch $@

clean:
	rm -rf $(VENV) build dist out stages/kernels/c/*.so

$(VENV)/.has-%: $(BUILD_INPUTS) | $(PY)
	$(PY) -m pip install --quiet --editable ".[$*]"
	touch $@

$(PY):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
