PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.base
	$(BIN)/python -m seqkit sentiment

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# The CUDA plugin must match its JAX, so this has an environment of its own, about 1 GB.
GPU_PYTHON ?= python3.12
GPU_VENV ?= .venv-gpu-check
GPU_JAX := 0.11.2

gpu-check: $(GPU_VENV)/.ready
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m benchmarks.gpu_check $(ARGS)

$(GPU_VENV)/.ready: pyproject.toml
	$(GPU_PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install -q -e . jax==$(GPU_JAX) jax-cuda13-plugin==$(GPU_JAX) \
		jax-cuda13-pjrt==$(GPU_JAX) nvidia-cuda-nvcc
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "seqkit needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	@touch $@
