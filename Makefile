PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
BIN := $(VENV)/bin
CXX_FILES := $(shell find csrc tests/native -name '*.h' -o -name '*.cpp')
# Folders are listed too, so that removing a file also causes a build.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find cmake csrc)
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: build demo smoke test test-emulated emulators test-sanitized test-triton interpret-triton compile-triton lint format setup
.PHONY: cross-windows cross-macos test-wine compile-ports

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

# These compile and link everything for another system. The first use also builds zig's C++ library, for some minutes.
CROSS_TIERS ?= all
CROSS = cmake -S . -G Ninja -DTAUT_TIERS="$(CROSS_TIERS)" -DTAUT_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
	-Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
PYTHON_VERSION = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')
PYTHON_TAG = $(subst .,,$(PYTHON_VERSION))
# This is the folder of a Python for Windows, of the same version as $(VENV)'s.
WINDOWS_PYTHON ?= $(CURDIR)/build/windows-python

$(WINDOWS_PYTHON):
	micromamba create --yes --prefix $@ --platform win-64 --channel conda-forge python=$(PYTHON_VERSION)

cross-windows: $(VENV)/tools | $(WINDOWS_PYTHON)
	$(CROSS) -B build/windows --toolchain cmake/toolchains/windows.cmake -DNB_SUFFIX=.pyd \
		-DPython_INCLUDE_DIR=$(WINDOWS_PYTHON)/include -DPython_LIBRARY=$(WINDOWS_PYTHON)/libs/python$(PYTHON_TAG).lib
	cmake --build build/windows --target all replay

cross-macos: $(VENV)/tools
	$(CROSS) -B build/macos --toolchain cmake/toolchains/macos.cmake -DNB_SUFFIX=.so
	cmake --build build/macos --target all replay

# Runs the kernel tests in the build for Windows. Needs Wine.
test-wine: setup cross-windows
	$(BIN)/pytest --numprocesses 2 --wine $(TIER)

# This is the quick part of the cross builds: it compiles the code that differs between systems, and links nothing.
COMPILE_PORT = $(BIN)/python -m ziglang c++ -std=c++20 -Wall -Wextra -Werror -Icsrc -c -o build/port.o
compile-ports: $(VENV)/tools
	for file in csrc/os/*.cpp csrc/os/windows/*.cpp; do $(COMPILE_PORT) -target x86_64-windows-gnu $$file || exit; done
	for file in csrc/os/*.cpp csrc/os/posix/*.cpp; do $(COMPILE_PORT) -target aarch64-macos $$file || exit; done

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
	$(BIN)/mypy --platform win32 --follow-imports skip --no-warn-return-any --cache-dir build/mypy-windows src/taut/system
	$(BIN)/mypy --platform darwin --follow-imports skip --no-warn-return-any --cache-dir build/mypy-macos src/taut/system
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
