# Each target sets up what it needs, in .venv/ and .tools/.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.
# More flags for `lahar run` or pytest.
ARGS ?=

VENV := .venv
BIN := $(VENV)/bin
SETUP := sh scripts/setup.sh
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(BIN)/python -m pytest --dist loadfile
LAVAPIPE := $(CURDIR)/.tools/lavapipe
RADV := $(CURDIR)/.tools/radv/usr

export MODEL PROMPT
# The tests start hundreds of processes, and without bytecode each takes half as long again to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all test-spills test-tiles test-windows lint shaders tools vulkan windows
.NOTPARALLEL:

# Stream an answer, and show where the time went.
run: vulkan
	@$(BIN)/lahar run "$$MODEL" "$$PROMPT" --temperature 0 -n 32 $(ARGS)

# Tests of services spend much of their time waiting, so even two cores have room for three.
test: $(VENV)/has-test vulkan
	@$(SETUP) test-packages
	$(PYTEST) -n 3 --tier=quick $(ARGS)

# Also those that need torch, a browser, a download or minutes.
test-all: $(VENV)/has-dev vulkan
	@$(SETUP) test-packages chromium iproute2
	$(PYTEST) -n 3 $(ARGS)

# The kernel and accuracy tests on a lavapipe that has cooperative matrices. Its validation layer needs a newer
# C++ library than the system's, which NumPy would load first.
test-tiles: $(VENV)/has-dev vulkan tools
	driver=$$(ls "$(LAVAPIPE)"/share/vulkan/icd.d/lvp_icd*.json) && \
	LD_PRELOAD="$(LAVAPIPE)/lib/libstdc++.so.6" \
	VK_DRIVER_FILES="$$driver" VK_ICD_FILENAMES="$$driver" \
	VK_LAYER_PATH="$(LAVAPIPE)/share/vulkan/explicit_layer.d" $(PYTEST) $(ARGS) \
		-n auto --maxprocesses 4 --no-loadscope-reorder tests/system/test_quantised.py tests/worker

# Compiles the kernels for RDNA2 and RDNA3, which need not be here, and fails if one spills registers.
test-spills: vulkan .tools/radv/done
	for family in navi21 navi31; do \
		driver=$$(ls "$(RADV)"/share/vulkan/icd.d/radeon_icd*.json) && \
		RADV_FORCE_FAMILY=$$family LD_LIBRARY_PATH="$$(echo "$(RADV)"/lib/*-linux-gnu)" \
		VK_DRIVER_FILES="$$driver" VK_ICD_FILENAMES="$$driver" $(BIN)/python benchmarks/spills.py || exit; \
	done

# The wheel on Windows Python, under Wine.
test-windows: $(VENV)/has-dev vulkan windows
	$(PYTEST) -m '' tests/system/test_windows.py $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --platform win32
	$(BIN)/mypy --platform darwin
	$(BIN)/lint-imports

# Rebuild the committed SPIR-V.
shaders: $(VENV)/has-lahar .tools/shaderc/done
	$(BIN)/python -m lahar.shaders.build .tools/shaderc/bin/glslc

# The programs from conda-forge that a few tests need.
tools: .tools/lavapipe/done .tools/llama/done .tools/shaderc/done

windows: .tools/windows/done
	$(INSTALL) --no-deps --no-compile --upgrade --target .tools/windows/Lib/site-packages .

vulkan: $(VENV)/has-lahar
	@$(SETUP) vulkan $(VENV)

$(BIN)/pip:
	@$(SETUP) venv $(VENV)

$(VENV)/has-lahar: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	@touch $@

$(VENV)/has-test: $(VENV)/has-lahar
	$(INSTALL) -e '.[test]'
	@touch $@

$(VENV)/has-dev: $(VENV)/has-lahar
	$(INSTALL) -e '.[dev]'
	@touch $@ $(VENV)/has-test

.tools/shaderc/done:
	$(SETUP) conda $(@D) shaderc=2026.3 spirv-tools=2026.4
	@touch $@

.tools/windows/done: $(VENV)/has-lahar
	@$(SETUP) test-packages binutils-mingw-w64-x86-64 wine wine64 xvfb
	sh scripts/windows.sh $(@D) $(BIN)/python
	@touch $@

.tools/radv/done:
	$(SETUP) radv $(@D)
	@touch $@

.tools/llama/done:
	$(SETUP) conda $(@D) 'llama.cpp=9222=cpu*'
	@touch $@

# The layer's manifest names its library without a folder, where the loader would not find it.
.tools/lavapipe/done:
	$(SETUP) conda $(@D) mesa-lavapipe=26.2 vulkan-validation-layers=1.4.341
	sed -i 's|"libVkLayer|"../../../lib/libVkLayer|' $(@D)/share/vulkan/explicit_layer.d/*.json
	@touch $@
