PYTHON ?= python3
PYTHON_311 ?= python3.11
PYTHON_312 ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
# Python compiles only the modules that get imported, which is few of PyTorch's and Keras's.
INSTALL := -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal
UV_VENV := $(BIN)/python -m uv venv -q --allow-existing
UV_INSTALL := $(BIN)/python -m uv pip install -q
TEST_TOOLS := chex pytest pytest-xdist
NOTEBOOKS := $(wildcard notebooks/*.ipynb)
# Installing builds the native kernel, so an environment is out of date when one of these changes.
INSTALLED := pyproject.toml native/CMakeLists.txt $(wildcard native/*/*)
CPP := $(shell find native tests benchmarks -name '*.cc' -o -name '*.h')

.PHONY: demo test test-rest test-all test-native test-clang test-install test-versions test-floors
.PHONY: lint notebooks $(NOTEBOOKS) api bench rehearse gpu-check gpu-check-short

demo: $(VENV)/.base
	$(BIN)/python -m seqkit sentiment $(ARGS)

# With the Python $(1), the tests that the markers $(2) pick: the numerical core as users compile
# it, then the others without XLA's optimisations. To run a few tests, call pytest itself.
define TEST_WITH
$(1) $(PYTEST) -m 'core and $(2)' $(ARGS)
SEQKIT_QUICK_COMPILE=1 $(1) $(PYTEST) -m 'not core and not gpu_check and $(2)' $(ARGS)
endef

test: $(VENV)/.dev
	$(call TEST_WITH,$(BIN)/python,not exhaustive)

test-rest: $(VENV)/.dev
	$(call TEST_WITH,$(BIN)/python,exhaustive)

test-all: test test-rest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --style=file:native/.clang-format --dry-run -Werror $(CPP)

# ARGS=--inplace stores the new outputs.
notebooks: $(NOTEBOOKS)
$(NOTEBOOKS): $(VENV)/.dev
	$(BIN)/jupyter execute --timeout 600 $(ARGS) $@

api: $(VENV)/.dev
	$(BIN)/python -m tools.api

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# The C++ on random shapes and layouts: under sanitisers, on each instruction set, and emulated.
# BUILDS=sanitisers or BUILDS=neon picks some, and OPERATIONS=attention some kernels. SEED and TRIALS
# change what is drawn.
test-native: $(VENV)/.dev
	$(MAKE) -f tests/kernels/fuzz/Makefile PYTHON=$(BIN)/python $(BUILDS)

# The native kernels' tests, on a build by Clang. It is not stripped, so that it names its compiler.
test-clang: $(VENV)/.dev
	$(UV_VENV) -p $(BIN)/python .venv-clang
	CXX=clang++ $(UV_INSTALL) -p .venv-clang --reinstall-package seqkit -C install.strip=false -e . $(TEST_TOOLS)
	grep -q 'clang version' .venv-clang/lib/*/site-packages/seqkit/kernels/librnn_portable.so
	SEQKIT_EXPECT_NATIVE=1 .venv-clang/bin/python $(PYTEST) tests/rnn/backends/native tests/kernels/test_native.py \
		tests/layers/test_mamba.py $(ARGS)

# SOURCES=wheel tries only the first of: wheel git no-compiler.
test-install:
	PYTHON=$(PYTHON) tools/check_install.sh $(SOURCES)

# Each JAX has an environment of its own. EXTRAS=dev adds PyTorch, several GB, and so its tests.
JAX_VERSIONS := 0.10.2 0.11.2 newest
EXTRAS ?= test

test-versions: $(JAX_VERSIONS:%=test-jax-%)

test-jax-%: install-jax-%
	$(call TEST_WITH,.venv-jax-$*/bin/python,not exhaustive)

test-core-jax-%: install-jax-%
	.venv-jax-$*/bin/python $(PYTEST) -m core $(ARGS)

install-jax-%: $(VENV)/.dev
	$(UV_VENV) -p $(if $(filter 0.10.2,$*),$(PYTHON_311),$(PYTHON_312)) .venv-jax-$*
	$(UV_INSTALL) -p .venv-jax-$* -U -e '.[$(EXTRAS)]' $(if $(filter newest,$*),jax jaxlib,jax==$* jaxlib==$*)
	.venv-jax-$*/bin/python -c 'import jax; print("jax", jax.__version__)'

# Every dependency at the oldest version that pyproject.toml allows.
test-floors: $(VENV)/.dev
	$(UV_VENV) -p $(PYTHON_311) .venv-floors
	$(UV_INSTALL) -p .venv-floors --resolution lowest-direct -e '.[test]'
	$(call TEST_WITH,.venv-floors/bin/python,not exhaustive)

# The CUDA plugin must match its JAX, so this has an environment of its own, about 1 GB. Like the
# GPU machines that it stands for, it has no native kernel.
GPU_PYTHON ?= $(PYTHON_312)
GPU_JAX ?= 0.11.2
GPU_VENV ?= .venv-gpu-check-$(GPU_JAX)

# The short part is for CI: one cell's launches, and one fused kernel through the compiler.
gpu-check-short: $(GPU_VENV)/.ready
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m benchmarks.gpu_check --cells LSTM --dtype float32 --no-attention
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m pytest -q -m gpu_check tests/rnn/backends/fused/test_compiling.py -k 'lstm-256-bfloat16-reverse or cluster'

# STAGES="imdb fused" picks some.
rehearse: $(VENV)/.dev
	$(BIN)/python -m benchmarks.hardware --rehearse --out $$(mktemp -d) $(if $(STAGES),--stages $(STAGES))

gpu-check: $(GPU_VENV)/.ready
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python $(PYTEST) -m gpu_check tests/rnn/backends/fused
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m benchmarks.gpu_check $(ARGS)

$(GPU_VENV)/.ready: pyproject.toml
	$(GPU_PYTHON) -m venv $(GPU_VENV)
	CXX=false $(if $(UV),$(UV) pip install -q -p $(GPU_VENV),$(GPU_VENV)/bin/python $(INSTALL)) \
		-e . jax==$(GPU_JAX) jax-cuda13-plugin==$(GPU_JAX) \
		jax-cuda13-pjrt==$(GPU_JAX) nvidia-cuda-nvcc $(TEST_TOOLS)
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "seqkit needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(INSTALLED) | $(BIN)/python
	$(BIN)/python $(INSTALL) -e .
	@touch $@

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: $(INSTALLED) | $(BIN)/python
	$(BIN)/python $(INSTALL) -e '.[$*]'
	@touch $@
