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

# What `make test` leaves to other targets, to stay within ten minutes on two cores.
KERNELS := tests/runtimes/kernels tests/runtimes/native
CELLS := tests/inside_torch/test_cells.py tests/layers/test_layers.py::test_layers_on_kernels \
	tests/layers/test_state_layers_against_peers.py::test_outputs_and_gradients_on_kernels
RUNS := tests/lm/test_lm_resume.py tests/lm/test_lm_run_folder.py tests/lm/test_lm_mpi.py tests/fit/test_fit_resume.py
TOOLS := $(addprefix tests/runtimes/,drivers gpu_compilers oclgrind elsewhere) tests/releases
RANDOM := tests/engine/test_random_graphs.py tests/engine/test_random_expressions.py tests/engine/test_random_rates.py
# These need no PyTorch, so that an emulator can run them too.
ON_EACH_PROCESSOR := -m 'not opencl' -k 'not tuning' $(addprefix tests/runtimes/,kernels/test_elementary_functions.py \
	kernels/test_tiles.py native/test_views.py native/test_every_kernel.py)

.PHONY: demo test kernels runs opencl lint bench oclgrind graphs processors drivers intel gpu-compilers releases gpu

demo: $(VENV)/installed
	"$(BIN)/tnn" demo $(ARGS)

test: $(VENV)/installed-test
	$(PYTEST) -m 'not opencl' $(addprefix --ignore ,$(KERNELS) $(RUNS) $(TOOLS)) $(addprefix --deselect ,$(CELLS)) $(ARGS)

kernels: $(VENV)/installed-test
	$(PYTEST) -m 'not opencl' $(KERNELS) $(CELLS) $(ARGS)

runs: $(VENV)/installed-test
	$(PYTEST) -m 'not opencl' $(RUNS) $(ARGS)

opencl: $(VENV)/installed-test
	$(PYTEST) -m opencl $(addprefix --ignore ,$(TOOLS)) $(addprefix --deselect ,$(RANDOM:%=%::test_kernels)) $(ARGS)

lint: $(VENV)/installed-lint
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"

bench: $(VENV)/installed-bench
	"$(BIN)/python" -m benchmarks $(ARGS)

oclgrind: $(VENV)/installed-test
	@command -v oclgrind >/dev/null || { echo "Install Oclgrind first: apt install oclgrind" >&2; exit 1; }
	$(PYTEST) tests/runtimes/oclgrind $(ARGS)

graphs: export TNN_TEST_KERNEL_GRAPHS ?= 32
graphs: $(VENV)/installed-test
	$(PYTEST) $(RANDOM) tests/runtimes/native tests/runtimes/opencl -k 'test_kernels or random_networks' $(ARGS)

processors: $(VENV)/installed-test
	@command -v qemu-aarch64 clang-19 >/dev/null || { echo "First: apt install qemu-user clang-19 libclang-rt-19-dev" >&2; exit 1; }
	$(PYTEST) tests/runtimes/elsewhere $(ARGS)
ifeq ($(shell uname -m),x86_64)
	$(PYTEST) $(ON_EACH_PROCESSOR) $(RANDOM:%=%::test_kernels) --processor x86-64
	if grep -qw avx2 /proc/cpuinfo; then $(PYTEST) $(ON_EACH_PROCESSOR) $(RANDOM:%=%::test_kernels) --processor x86-64-v3; fi
	$(MAKE) $(VENV)/arm/python
	$(subst $(BIN),$(VENV)/arm,$(PYTEST)) $(ON_EACH_PROCESSOR)
endif

drivers: $(VENV)/installed-test
	$(PYTEST) tests/runtimes/drivers $(ARGS)

intel: export OCL_ICD_VENDORS = $(abspath $(VENV))/intel/lib/libintelocl.so
intel: export TNN_DEVICE = Intel(R) OpenCL
intel: $(VENV)/installed-test $(VENV)/intel/installed
	$(PYTEST) $(RANDOM) $(KERNELS) tests/runtimes/opencl tests/runtimes/drivers/test_fast_math.py tests/layers tests/optimizers \
		-k 'opencl or fast_math' $(ARGS)

gpu-compilers: $(VENV)/installed-test $(VENV)/installed-nvidia
	@command -v clang-19 >/dev/null || { echo "First: apt install clang-19 libclc-19 rocm-device-libs" >&2; exit 1; }
	$(PYTEST) tests/runtimes/gpu_compilers $(ARGS)

# The release's own tests run in several processes, so these take turns.
releases: $(VENV)/installed-test
	$(PYTEST) -n 0 --capture no tests/releases $(ARGS)

gpu: export TNN_DEVICE ?= gpu
gpu: $(VENV)/installed-test
	"$(BIN)/tnn" devices --tune
	$(PYTEST) $(addprefix --ignore ,$(TOOLS))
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

$(VENV)/installed-nvidia: | $(VENV)/bin/pip
	"$(BIN)/python" -m pip install --quiet "nvidia-cuda-nvcc-cu12>=12.4"
	@touch $@

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/pip
	"$(BIN)/python" -m pip install --quiet --no-compile --editable ".[$*]"
	@touch $@
