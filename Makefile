PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
BIN := $(VENV)/bin
CXX_FILES := $(shell find csrc tests/native -name '*.h' -o -name '*.cpp')
# Folders are listed too, so that removing a file also causes a build.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find cmake csrc)
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: build demo smoke test test-emulated emulators test-sanitized test-triton interpret-triton compile-triton lint format setup

demo: build
	$(BIN)/taut compress $(DEMO_MODEL) -o build/demo --force
	$(BIN)/taut run build/demo "Explain in a few sentences why the sky is blue." --max-tokens 120

# Builds only this CPU's fastest tier, while the dependencies install. Run it again after editing a kernel.
build:
	@$(MAKE) --no-print-directory --silent --jobs 2 $(VENV)/dependencies $(VENV)/built-native

# On a fresh clone this runs before the development tools can hold back or supply any dependency.
smoke: build
	$(BIN)/taut run tests/golden/folder-v1 "a" --max-tokens 2

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(TEST_OPTIONS)

# Needs an x86-64 Linux machine with qemu-user and g++-aarch64-linux-gnu.
CPUS ?= alder-lake haswell nehalem armv8.6 neoverse-n1 cortex-a53
test-emulated: setup emulators
	$(BIN)/pytest --numprocesses 2 $(addprefix --emulate ,$(CPUS))

emulators: $(VENV)/built
	cmake -S . -B build/aarch64 -G Ninja -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build build/aarch64 --target replay taut_i8mm taut_neon $(if $(filter cortex-a53,$(CPUS)),taut_portable)
	cmake --build build/python --target replay replay_vnni

# TIER is one that this CPU runs.
TIER ?= avx2
test-sanitized: setup
	cmake -S . -B build/address -G Ninja -DTAUT_SANITIZE=address,undefined
	cmake -S . -B build/thread -G Ninja -DTAUT_SANITIZE=thread
	cmake --build build/address --target replay taut_$(TIER)
	cmake --build build/thread --target replay taut_$(TIER)
	$(BIN)/pytest --numprocesses 2 --sanitized address:$(TIER) --sanitized thread:$(TIER)

test-triton: setup
	$(MAKE) --jobs 2 --output-sync interpret-triton compile-triton

interpret-triton:
	TRITON_INTERPRET=1 $(BIN)/pytest tests/gpu/test_kernels.py tests/gpu/test_models.py tests/gpu/test_recurrence.py \
		tests/gpu/test_dynamics.py tests/gpu/test_many_structures.py

compile-triton:
	$(BIN)/pytest tests/gpu/test_compiling.py $(TEST_OPTIONS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --cache-dir build/import-linter
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# Builds every tier, and installs the development tools.
setup: $(VENV)/dependencies $(VENV)/built $(VENV)/tools

$(VENV)/builder:
	@echo "Making $(VENV), with the build tools"
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile scikit-build-core nanobind cmake ninja
	touch $@

LIST_DEPENDENCIES := import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")
$(VENV)/dependencies: $(VENV)/builder pyproject.toml
	@echo "Installing taut's dependencies"
	$(BIN)/python -c '$(LIST_DEPENDENCIES)' >$@.txt
	$(BIN)/pip install --quiet --no-compile --requirement $@.txt
	touch $@

# Each of these two builds replaces the other, but they share their object files. Without MAKEFLAGS, Ninja uses every
# core whatever --jobs says.
INSTALL_TAUT := MAKEFLAGS= $(BIN)/pip install --verbose --no-deps --no-compile --no-build-isolation \
	--config-settings build-dir=build/python --editable .

$(VENV)/built-native: $(VENV)/builder $(BUILD_INPUTS)
	@echo "Compiling the kernels for this CPU"
	rm -f $(VENV)/built
	TAUT_TIERS=native $(INSTALL_TAUT)
	touch $@

$(VENV)/built: $(VENV)/builder $(BUILD_INPUTS)
	TAUT_TIERS=all $(INSTALL_TAUT)
	touch $@ $(VENV)/built-native

$(VENV)/tools: $(VENV)/dependencies requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt
	touch $@
