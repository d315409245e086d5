# Every target works in a fresh clone. docs/internals/development.md describes them.

PYTHON ?= python3
VENV := .venv
BUILD := build/dev
TRITON := build/triton
JOBS ?= $(shell nproc)
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
unexport PYTHONDONTWRITEBYTECODE  # the tests start many processes, and pip compiles nothing
IN_VENV := PATH="$(CURDIR)/$(VENV)/bin:$$PATH"
PYTEST := $(IN_VENV) OMP_NUM_THREADS=1 pytest --numprocesses $(JOBS) --dist loadfile
CTEST := $(IN_VENV) ctest --output-on-failure --no-tests=error --parallel $(JOBS)

HAVE_NVCC := $(if $(shell command -v nvcc),ON,OFF)
# The tests compile for one architecture; test-full leaves the choice to CMake, which takes all.
CUDA_ARCHITECTURES := -DTRTSTACK_CUDA_ARCHITECTURES=90a-real
SELECTED_TESTS := not slow
SANITIZERS := address,undefined
CXX_FILES = $(shell git ls-files '*.h' '*.cpp' '*.cuh' '*.cu')
ignoring = $(addprefix --ignore tests/,$(1))
NVIDIA_TESTS := cuda tensorrt_target triton_server
LONGER_TESTS := accuracy/test_unfused.py api/test_type_stub.py bench cluster docs quality robustness

# What this machine can test. The programs that need a GPU are built only where there is one.
CUDA_LABELS := cuda
ifeq ($(HAVE_NVCC),OFF)
  $(info Skipping the CUDA tests: nvcc is not on the path.)
  UNTESTABLE += cuda
else ifneq ($(shell nvidia-smi -L 2>/dev/null | grep ^GPU),)
  CUDA_LABELS := cuda|gpu
  EXTRA_TARGETS := gpu_tests
endif
ifeq ($(shell uname -sm),Linux x86_64)
  NVIDIA_PACKAGES := $(VENV)/.tensorrt $(TRITON)/bin/tritonserver
else
  $(info Skipping the TensorRT and Triton tests: their packages need x86-64 Linux.)
  UNTESTABLE += tensorrt_target triton_server
endif

.NOTPARALLEL:
.PHONY: demo demo-cuda build benchmarks lint format check test test-full test-all test-host \
        test-sanitizers test-python test-cuda test-tensorrt test-triton test-cluster soak fuzz \
        gpu-bundle gpu-check hardware-status clean

demo: $(VENV)/bin/pip
	$(IN_VENV) pip install --quiet .
	$(IN_VENV) trtstack build $(DEMO_MODEL) --qformat int8 -o build/demo-engine
	$(IN_VENV) trtstack run build/demo-engine "Why is the sky blue?" --temperature 0 --max-tokens 200

demo-cuda: $(VENV)/bin/pip
	$(IN_VENV) scripts/demo-cuda $(DEMO_MODEL)

check: lint test-host
	$(PYTEST) -m "not slow and not real_model" $(call ignoring,$(NVIDIA_TESTS) $(LONGER_TESTS))

# Installs and linters leave a core idle, and the sanitized build takes that time.
test: $(VENV)/.compilers
	$(IN_VENV) nice -n 19 scripts/build-sanitized address,undefined >/dev/null & \
	  $(MAKE) test-all; status=$$?; wait; exit $$status
	$(MAKE) test-sanitizers

test-all: lint $(NVIDIA_PACKAGES)
	$(CTEST) --test-dir $(BUILD) -L 'host|$(CUDA_LABELS)'
	$(PYTEST) -m "$(SELECTED_TESTS)" $(call ignoring,$(UNTESTABLE))

test-full: $(VENV)/.mooncake build/dynamo
	TRTSTACK_SLOW_TESTS=1 $(MAKE) test SELECTED_TESTS= CUDA_LABELS='cuda|gpu|slow' \
	  EXTRA_TARGETS='benchmarks $(if $(filter ON,$(HAVE_NVCC)),gpu_tests)' \
	  CUDA_ARCHITECTURES=-UTRTSTACK_CUDA_ARCHITECTURES SANITIZERS='address,undefined thread'

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.compilers: $(VENV)/bin/pip requirements-build.txt
	scripts/install-system-packages
	$(IN_VENV) pip install --quiet --no-compile -r requirements-build.txt
	touch $@

$(VENV)/.tools: $(VENV)/.compilers requirements-dev.txt
	$(IN_VENV) pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

$(VENV)/.mooncake: $(VENV)/.tools
	scripts/install-system-packages iproute2 libcurl4 libibverbs1 libnuma1
	$(IN_VENV) pip install --quiet --no-compile mooncake-transfer-engine-non-cuda==0.3.13.post1
	touch $@

# Dynamo's two packages alone: its pins would replace packages that the server needs.
build/dynamo: $(VENV)/.mooncake
	$(IN_VENV) pip install --quiet --no-compile kubernetes-validate msgspec
	$(IN_VENV) pip install --quiet --no-compile --no-deps --upgrade --target $@ \
	  ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1
	touch $@

# An editable install, and beside it the C++ tests and examples.
build: $(VENV)/.tools
	$(IN_VENV) pip install --no-build-isolation --editable '.[bench,serve]' -Cbuild-dir=$(BUILD) \
	  -Ccmake.define.TRTSTACK_TESTS=ON -Ccmake.define.TRTSTACK_WERROR=ON \
	  -Ccmake.define.TRTSTACK_CUDA=$(HAVE_NVCC) -Ccmake.define.TRTSTACK_CUDA_EMULATED=$(HAVE_NVCC) \
	  -Ccmake.args=$(CUDA_ARCHITECTURES) $(addprefix -Cbuild.targets=,all $(EXTRA_TARGETS))

benchmarks: build
	$(IN_VENV) cmake --build $(BUILD) --target benchmarks

lint: build
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) mypy
	$(IN_VENV) lint-imports --no-cache
	$(IN_VENV) scripts/check-includes
	@$(IN_VENV) clang-format --dry-run --Werror $(CXX_FILES)
	$(IN_VENV) scripts/tidy $(BUILD) $(JOBS)

format: $(VENV)/.tools
	$(IN_VENV) ruff format .
	@$(IN_VENV) clang-format -i $(CXX_FILES)

test-host: build
	$(CTEST) --test-dir $(BUILD) -L host

test-sanitizers: $(VENV)/.tools
	$(IN_VENV) scripts/test-sanitized $(SANITIZERS)

test-python: build
	$(PYTEST) -m "$(SELECTED_TESTS)" $(call ignoring,$(NVIDIA_TESTS) cluster)

test-cuda: build
ifeq ($(HAVE_NVCC),ON)
	$(CTEST) --test-dir $(BUILD) -L '$(CUDA_LABELS)'
	$(PYTEST) -m "$(SELECTED_TESTS)" tests/cuda
endif

$(VENV)/.tensorrt: $(VENV)/.tools requirements-tensorrt.txt
	$(IN_VENV) pip install --quiet --no-compile -r requirements-tensorrt.txt
	touch $@

ifdef NVIDIA_PACKAGES
# With TensorRT_ROOT in the environment, this also tests the C++ shells and the runner.
test-tensorrt: build $(VENV)/.tensorrt
	$(PYTEST) -m "$(SELECTED_TESTS)" tests/tensorrt_target

test-triton: build $(TRITON)/bin/tritonserver
	$(PYTEST) -m "$(SELECTED_TESTS)" tests/triton_server
endif

$(TRITON)/bin/tritonserver: $(VENV)/.tools requirements-triton.txt scripts/triton-env
	$(IN_VENV) scripts/triton-env $(TRITON)

test-cluster: build
	$(PYTEST) -m "$(SELECTED_TESTS)" tests/cluster

soak: build
	$(IN_VENV) scripts/soak --seconds $(or $(DURATION),1200) --seed $(or $(SEED),0)

fuzz: build
	$(IN_VENV) scripts/fuzz $(or $(DURATION),120)

gpu-bundle: $(VENV)/.tools
	$(IN_VENV) PYTHONPATH=scripts:tests python -m gpu_check.bundle

# Uses $(PYTHON) and its packages as they are, so that it works offline.
gpu-check:
	PYTHONPATH="scripts:$$PYTHONPATH" $(PYTHON) -m gpu_check $(STAGES) \
	  $(addprefix --report=,$(REPORT)) $(addprefix --seconds=,$(DURATION))

hardware-status: build
	$(IN_VENV) PYTHONPATH=scripts python -m gpu_check.status $(BUILD)/backends/libtrtstack_cuda.so \
	  $(addprefix --add=,$(REPORT))

clean:
	rm -rf build
