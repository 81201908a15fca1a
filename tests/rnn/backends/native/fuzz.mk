# Builds fuzz.cc in several ways, each with warnings as errors, and runs it. `make test-native`
# calls this. The emulated run needs Debian's g++-aarch64-linux-gnu and qemu-user.
SEED ?= 0
TRIALS ?= 100
BUILD := build/fuzz
FILES := $(wildcard native/rnn/*.cc) tests/rnn/backends/native/fuzz.cc
FLAGS := -std=c++17 -Wall -Wextra -Wshadow -Werror -Inative
JAXLIB = $(shell $(PYTHON) -c 'import jaxlib; print(jaxlib.__path__[0])')
# Each build tests the instructions that this CPU has, unless its own flags take some away.
HERE := $(if $(filter x86_64,$(shell uname -m)),-march=native)
ADDRESS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS

flags_address := $(HERE) $(ADDRESS)
flags_address-portable := -DSEQKIT_PORTABLE $(ADDRESS)
flags_address-avx2 := -mavx2 -mfma $(ADDRESS)
flags_thread := $(HERE) -O1 -g1 -fsanitize=thread
flags_neon := -O2 -static
$(BUILD)/neon: CXX := aarch64-linux-gnu-g++
neon: RUN := qemu-aarch64
# Older thread sanitisers fail at once under the wide address randomisation of newer Linux.
thread: RUN := setarch -R

SANITISED := address address-portable thread $(if $(HERE),address-avx2)
RUNS := $(SANITISED) $(if $(HERE),neon)
.PHONY: all sanitisers ffi $(RUNS)
all: ffi $(RUNS)
sanitisers: ffi $(SANITISED)

ffi:
	$(CXX) $(FLAGS) -isystem $(JAXLIB)/include -fsyntax-only native/core/ffi.cc

$(RUNS): %: $(BUILD)/%
	$(RUN) $< $(SEED) $(TRIALS)

$(BUILD)/%: $(FILES) $(wildcard native/*/*.h tests/rnn/backends/native/*.h)
	@mkdir -p $(BUILD)
	$(CXX) $(FLAGS) $(flags_$*) $(FILES) -pthread -o $@
