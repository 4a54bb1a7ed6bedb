BIN := .venv/bin
DATA ?= ../shared/data
PEER_PYTHON ?= $(CURDIR)/.venv-peer/bin/python
BENCH := DATA="$(DATA)" PEER_PYTHON="$(PEER_PYTHON)" $(BIN)/python -m benchmarks
# Two workers of one thread each finish sooner than one of two, and gloo ranks get one thread anyway.
# With these thresholds glibc reuses freed tensors, and does not fault their pages in again.
PYTEST := OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=1073741824 \
	$(BIN)/pytest -n 2 --dist worksteal

export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1
# pip compiles nothing here, and without cached bytecode each process takes three times as long to import torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-peer demo test test-slow test-extended lint bench bench-full bench-gpu reproduce

# .venv/installed is a copy of the pyproject.toml that was installed last.
install:
	@scripts/create-venv .venv
	@cmp -s pyproject.toml .venv/installed || { \
		echo "Installing distill-ad and its dependencies, which takes a few minutes" && \
		$(BIN)/pip install --quiet --no-compile --disable-pip-version-check --editable ".[dev]" && \
		cp pyproject.toml .venv/installed; }

demo: install
	$(BIN)/accelerate launch --config_file launch/accelerate/gpu.yaml launch/train.py --arch mst
	$(BIN)/distill train --arch bsdrd
	$(BIN)/python sweeps/run.py lambdas.yaml

test: install
	$(PYTEST)

test-slow: install
	$(PYTEST) -m "slow and not extended"

test-extended: install
	$(PYTEST) -m extended

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# anomalib has its own environment, and is never a dependency.
install-peer:
	@scripts/create-venv .venv-peer
	test -f .venv-peer/installed || .venv-peer/bin/pip install --quiet anomalib torch torchvision onnx onnxruntime onnxscript openvino nncf
	@touch .venv-peer/installed

bench: install install-peer
	$(BENCH).suite accuracy capsule --seed 0
	$(BENCH).field patchcore-small capsule --minutes 2
	$(BENCH).speed

bench-full: install install-peer
	$(BENCH).suite accuracy
	$(BENCH).field patchcore
	$(BENCH).field dinomaly
	$(BENCH).speed
	$(BENCH).prediction latency patchcore dinomaly-base

bench-gpu: install
	$(BIN)/pytest tests/distill/training/test_cuda.py
	$(BENCH).gpu

reproduce: install
	$(BENCH).reproduce "$(DATA)" $(FLAGS)
