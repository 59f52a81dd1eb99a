# Each target makes the virtual environment and installs what it needs. ARGS goes to the command:
#   make test ARGS="-k lua"      make bench ARGS="train --only word"
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Packages are installed without bytecode, which is then written for just the modules that are used.
unexport PYTHONDONTWRITEBYTECODE

# The tests spend their time compiling kernels, which takes one core each; BLAS threads would only spin beside them.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 "$(BIN)/python" -m pytest -n auto --maxprocesses 8

# pyproject.toml explains the markers.
ON_EACH_PROCESSOR := -m 'each_processor and not opencl'
# An emulator cannot even collect the other files, which may import PyTorch.
EMULATED = $(shell grep -rl --include='test_*.py' mark.each_processor tests)

.PHONY: demo test test-all lint bench processors intel versions gpu

demo: $(VENV)/installed
	"$(BIN)/tnn" demo $(ARGS)

test: $(VENV)/installed-test
	$(PYTEST) -m 'not slow and not opencl' $(ARGS)

test-all: $(VENV)/installed-test $(VENV)/installed-nvidia
	@command -v oclgrind clang-19 >/dev/null || { echo "This needs the system packages that .ci/run installs." >&2; exit 1; }
	$(PYTEST) $(ARGS)

lint: $(VENV)/installed-lint
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"

bench: $(VENV)/installed-bench
	"$(BIN)/python" -m benchmarks $(ARGS)

processors: $(VENV)/installed-test $(VENV)/arm/python
	$(PYTEST) $(ON_EACH_PROCESSOR) --processor x86-64 $(ARGS)
	if grep -qw avx2 /proc/cpuinfo; then $(PYTEST) $(ON_EACH_PROCESSOR) --processor x86-64-v3 $(ARGS); fi
	$(subst $(BIN),$(VENV)/arm,$(PYTEST)) $(EMULATED) $(ON_EACH_PROCESSOR) -k 'not tuning' $(ARGS)

intel: export OCL_ICD_VENDORS = $(abspath $(VENV))/intel/lib/libintelocl.so
intel: export TNN_DEVICE = Intel(R) OpenCL
intel: $(VENV)/installed-test $(VENV)/intel/installed
	$(PYTEST) -m 'opencl and not slow' -k 'not test_drivers' $(ARGS)

# tnn.torch leans on the insides of Python and of PyTorch. Each name is a version of both, from conda-forge.
versions: $(foreach pair,3.11-2.8 3.13-2.14 3.14-2.10,$(VENV)/versions/$(pair)/installed)
	for own in $(^D); do $(subst $(BIN),$$own/bin,$(PYTEST)) tests/inside_torch -m 'not slow and not opencl' $(ARGS) || exit; done

gpu: export TNN_DEVICE ?= gpu
gpu: $(VENV)/installed-test
	"$(BIN)/tnn" devices --tune
	$(PYTEST) --ignore tests/releases $(addprefix --ignore tests/runtimes/,drivers gpu_compilers oclgrind elsewhere)
	"$(BIN)/python" -m benchmarks train sweep --gpu $(ARGS)

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("TNN needs Python 3.11: make PYTHON=python3.11")'
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/installed: pyproject.toml | $(VENV)/bin/pip
	"$(BIN)/python" -m pip install --quiet --no-compile --editable .
	@touch $@

$(VENV)/arm/python: | $(VENV)/installed-test
	tests/runtimes/elsewhere/arm_python.sh "$(VENV)/arm" "$(BIN)/python"

# Apart from the rest, where TNN does not look for drivers.
$(VENV)/intel/installed: | $(VENV)/bin/pip
	"$(BIN)/python" -m pip install --quiet --prefix "$(VENV)/intel" "intel-opencl-rt>=2026.2" intel-cmplr-lib-rt
	@touch $@

$(VENV)/versions/%/installed: pyproject.toml | $(VENV)/bin/pip
	micromamba create -qy -p "$(abspath $(@D))" -c conda-forge pip $(join python= pytorch-cpu=,$(subst -, ,$*))
	"$(@D)/bin/python" -m pip install --quiet --editable . pytest-xdist ncps snntorch pytorch-crf transformers
	@touch $@

$(VENV)/installed-nvidia: | $(VENV)/bin/pip
	"$(BIN)/python" -m pip install --quiet "nvidia-cuda-nvcc-cu12>=12.4"
	@touch $@

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/pip
	"$(BIN)/python" -m pip install --quiet --no-compile --editable ".[$*]"
	@touch $@
