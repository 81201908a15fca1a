# Builds each kernel with its fuzzer in several ways, with warnings as errors, and runs them.
# `make test-native` calls this from the project's root. The emulated run needs Debian's
# g++-aarch64-linux-gnu and qemu-user.
SEED ?= 0
TRIALS ?= 100
OPERATIONS ?= $(patsubst native/%/kernel.cc,%,$(wildcard native/*/kernel.cc))
BUILD := build/fuzz
FUZZ := tests/kernels/fuzz
FLAGS := -std=c++17 -Wall -Wextra -Wshadow -Werror -Inative
JAXLIB = $(shell $(PYTHON) -c 'import jaxlib; print(jaxlib.__path__[0])')
# A build uses this CPU's instruction set, unless its flags name another.
HERE := $(if $(filter x86_64,$(shell uname -m)),-march=native)
ADDRESS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS

flags_address := $(HERE) $(ADDRESS)
flags_address-portable := -DSEQKIT_PORTABLE $(ADDRESS)
flags_address-avx2 := -mavx2 -mfma $(ADDRESS)
# AVX-512's vector size and bfloat16 instructions, emulated in portable code.
flags_address-bf16 := -DSEQKIT_PORTABLE -DSEQKIT_EMULATE_BF16 -Wno-psabi $(ADDRESS)
flags_thread := $(HERE) -O1 -g1 -fsanitize=thread
flags_neon := -O2 -static
$(BUILD)/neon/%: CXX := aarch64-linux-gnu-g++
run/neon/%: RUN := qemu-aarch64
# Older thread sanitisers fail at once under the wide address randomisation of newer Linux.
run/thread/%: RUN := setarch -R

HAS_AVX512 := $(findstring __AVX512F__,$(shell $(CXX) $(HERE) -dM -E -x c++ /dev/null))
SANITISED := address address-portable thread $(if $(HAS_AVX512),address-avx2)
RUNS := $(SANITISED) $(if $(HERE),neon)
.PHONY: all sanitisers short ffi $(RUNS)
.SECONDARY:
.SECONDEXPANSION:
all: ffi $(RUNS) run/address-bf16/matmul
sanitisers: ffi $(SANITISED) run/address-bf16/matmul
# For CI: memory errors in every kernel, and data races in the two whose threads share the most.
short: ffi address run/thread/rnn run/thread/matmul

ffi:
	$(CXX) $(FLAGS) -isystem $(JAXLIB)/include -fsyntax-only native/core/ffi.cc

$(RUNS): $$(addprefix run/$$@/,$(OPERATIONS))

run/%: $(BUILD)/%.fuzz
	$(RUN) $< $(SEED) $(TRIALS)

$(BUILD)/%/main.o: $(FUZZ)/main.cc $(FUZZ)/problem.h native/core/operation.h
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(flags_$*) -c $< -o $@

$(BUILD)/%/plan.o: native/core/plan.cc native/core/plan.h native/core/range.h
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(flags_$*) -c $< -o $@

$(BUILD)/%.fuzz: $(BUILD)/$$(*D)/main.o $(BUILD)/$$(*D)/plan.o $(FUZZ)/$$(*F).cc \
		$$(wildcard native/$$(*F)/* native/core/*.h)
	$(CXX) $(FLAGS) $(flags_$(*D)) $(filter %.o %.cc,$^) -pthread -o $@
