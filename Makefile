PYTHON ?= python3
PYTHON_311 ?= python3.11
PYTHON_312 ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
# Python compiles only the modules that get imported, which is few of PyTorch's and Keras's.
INSTALL := -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal --durations 15
UV_VENV := $(BIN)/python -m uv venv -q --allow-existing
UV_INSTALL := $(BIN)/python -m uv pip install -q
TEST_TOOLS := chex pytest pytest-xdist
NOTEBOOKS := $(wildcard notebooks/*.ipynb)
# Installing builds the native kernels, so an environment is out of date when one of these changes.
INSTALLED := pyproject.toml native/CMakeLists.txt $(wildcard native/*/*)
CPP := $(shell find native tests benchmarks -name '*.cc' -o -name '*.h')

.PHONY: demo test test-rest test-all test-release test-variants test-native test-install test-floors
.PHONY: test-clang test-clang-short install-clang test-versions
.PHONY: lint docs notebooks $(NOTEBOOKS) api bench rehearse gpu-check gpu-check-short

demo: $(VENV)/.base
	$(BIN)/python -m seqkit sentiment $(ARGS)

QUICK := not exhaustive and not release

# Runs the tests that the markers $(2) select, with the Python $(1): first the numerical core under
# XLA's default settings, then the others without XLA's optimisations, which compiles faster.
# To run a few tests, call pytest directly.
define TEST_WITH
$(1) $(PYTEST) -m 'core and $(2)' $(ARGS)
SEQKIT_QUICK_COMPILE=1 $(1) $(PYTEST) -m 'not core and not gpu_check and $(2)' $(ARGS)
endef

test: $(VENV)/.dev
	$(call TEST_WITH,$(BIN)/python,$(QUICK))

test-rest: $(VENV)/.dev
	$(call TEST_WITH,$(BIN)/python,exhaustive and not release)

test-all: test test-rest

# Everything that CI leaves out. `make -k test-release` goes on after a part has failed.
test-release: test-variants test-clang test-core-jax-newest test-native rehearse notebooks \
	gpu-check test-install test-versions test-floors

test-variants: $(VENV)/.dev
	$(call TEST_WITH,$(BIN)/python,release)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --style=file:native/.clang-format --dry-run -Werror $(CPP)

# A broken link or anchor fails the build.
docs: $(VENV)/.docs
	$(BIN)/python -m tools.gather_docs
	PATH="$(abspath $(BIN)):$$PATH" zensical build --clean --strict
	@echo 'To read it: $(BIN)/python -m http.server -b localhost -d build/site'

# ARGS=--inplace stores the new outputs.
notebooks: $(NOTEBOOKS)
$(NOTEBOOKS): $(VENV)/.dev
	$(BIN)/jupyter execute --timeout 600 $(ARGS) $@

api: $(VENV)/.dev
	$(BIN)/python -m tools.api

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# The C++ on random shapes and layouts: under sanitisers, on each instruction set, and emulated.
# BUILDS=short, sanitisers or neon selects builds, and OPERATIONS=attention selects kernels. SEED and
# TRIALS change the random cases.
test-native: $(VENV)/.dev
	$(MAKE) -f tests/kernels/fuzz/Makefile PYTHON=$(BIN)/python $(BUILDS)

NATIVE_TESTS := tests/rnn/backends/native tests/layers/test_mamba.py \
	$(addprefix tests/kernels/,test_cache_write.py test_matmul.py test_native.py)

# The native kernels' tests, on a build by Clang.
test-clang: install-clang
	SEQKIT_EXPECT_NATIVE=1 .venv-clang/bin/python $(PYTEST) $(NATIVE_TESTS) $(ARGS)

# For CI: each kernel against its definition, on this CPU's fastest instruction set.
test-clang-short: CLANG_ENV := SEQKIT_BUILD_FOR=host
test-clang-short: install-clang
	SEQKIT_EXPECT_NATIVE=1 .venv-clang/bin/python $(PYTEST) -m any_compiler -k 'not portable' $(NATIVE_TESTS) $(ARGS)

# The libraries are not stripped, so that grep can tell which compiler built them.
install-clang: $(VENV)/.dev
	$(UV_VENV) -p $(BIN)/python .venv-clang
	CXX=clang++ $(CLANG_ENV) $(UV_INSTALL) -p .venv-clang --reinstall-package seqkit -C install.strip=false -e . $(TEST_TOOLS)
	grep -q 'clang version' .venv-clang/lib/*/site-packages/seqkit/kernels/librnn_portable.so

# SOURCES=wheel tries only the first of: wheel git no-compiler.
test-install:
	PYTHON=$(PYTHON) tools/check_install.sh $(SOURCES)

# Each JAX has an environment of its own. EXTRAS=dev adds PyTorch, several GB, and so its tests.
JAX_VERSIONS := 0.10.2 0.11.2 newest
EXTRAS ?= test

test-versions: $(JAX_VERSIONS:%=test-jax-%)

test-jax-%: install-jax-%
	$(call TEST_WITH,.venv-jax-$*/bin/python,$(QUICK))

test-core-jax-%: install-jax-%
	.venv-jax-$*/bin/python $(PYTEST) -m core $(ARGS)

# For CI: the code that depends most on JAX's internals. That is every transform of a few operations,
# and the step compiler's rules for JAX's primitives.
test-sample-jax-%: install-jax-%
	.venv-jax-$*/bin/python $(PYTEST) -m '$(QUICK)' -k 'any_jax or not test_promises' \
		tests/contract/test_promises.py tests/rnn/backends/native/program/test_operations.py \
		tests/kernels/test_library.py tests/test_lookalike_classes.py $(ARGS)
	.venv-jax-$*/bin/python $(PYTEST) tests/rnn/backends/native/program/test_rules.py \
		tests/rnn/backends/native/program/test_faults.py $(ARGS)

install-jax-%: $(VENV)/.dev
	$(UV_VENV) -p $(if $(filter 0.10.2,$*),$(PYTHON_311),$(PYTHON_312)) .venv-jax-$*
	$(UV_INSTALL) -p .venv-jax-$* -U -e '.[$(EXTRAS)]' $(if $(filter newest,$*),jax jaxlib,jax==$* jaxlib==$*)
	.venv-jax-$*/bin/python -c 'import jax; print("jax", jax.__version__)'

# Every dependency at the oldest version that pyproject.toml allows.
test-floors: $(VENV)/.dev
	$(UV_VENV) -p $(PYTHON_311) .venv-floors
	$(UV_INSTALL) -p .venv-floors --resolution lowest-direct -e '.[test]'
	$(call TEST_WITH,.venv-floors/bin/python,$(QUICK))

# The CUDA plugin must match its JAX, so this has an environment of its own, about 1 GB. Like the
# GPU machines that it stands for, it has no native kernels.
GPU_PYTHON ?= $(PYTHON_312)
GPU_JAX ?= 0.11.2
GPU_VENV ?= .venv-gpu-check-$(GPU_JAX)

# For CI: compiles one cell, one fused kernel and a few other programs for a GPU, and counts launches.
gpu-check-short: $(GPU_VENV)/.ready
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m benchmarks.gpu_check --cells LSTM --dtype float32 --no-attention
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m pytest -q -m gpu_check tests/rnn/backends/fused/test_compiling.py -k 'lstm-256-bfloat16-reverse or cluster'
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m benchmarks.gpu_counts --short

# STAGES="imdb fused" picks some.
rehearse: $(VENV)/.dev
	$(BIN)/python -m benchmarks.hardware --rehearse --out $$(mktemp -d) $(if $(STAGES),--stages $(STAGES))

# ARGS goes to benchmarks.gpu_check, and CASES selects among those of benchmarks.gpu_counts.
gpu-check: $(GPU_VENV)/.ready
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python $(PYTEST) -m gpu_check tests/rnn/backends/fused
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m benchmarks.gpu_check $(ARGS)
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m benchmarks.gpu_counts $(CASES)
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m benchmarks.sharding --h100

$(GPU_VENV)/.ready: pyproject.toml
	$(GPU_PYTHON) -m venv $(GPU_VENV)
	CXX=false $(if $(UV),$(UV) pip install -q -p $(GPU_VENV),$(GPU_VENV)/bin/python $(INSTALL)) \
		-e . jax==$(GPU_JAX) jax-cuda13-plugin==$(GPU_JAX) \
		jax-cuda13-pjrt==$(GPU_JAX) nvidia-cuda-nvcc $(TEST_TOOLS)
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "seqkit needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# The demo builds the kernels for this CPU only. Every other install builds every instruction set.
$(VENV)/.base: $(INSTALLED) | $(BIN)/python
	SEQKIT_BUILD_FOR=host $(BIN)/python $(INSTALL) -e .
	@touch $@

# One stamp for each extra in pyproject.toml. Any extra serves the demo, and dev includes docs.
$(VENV)/.%: $(INSTALLED) | $(BIN)/python
	$(BIN)/python $(INSTALL) -e '.[$*]'
	@touch $@ $(VENV)/.base $(if $(filter dev,$*),$(VENV)/.docs)
