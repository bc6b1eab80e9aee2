PYTHON ?= python3
VENV ?= .venv
# cuda12, cuda13, or empty where there is no NVIDIA driver.
CUDA ?= $(shell PYTHON="$(PYTHON)" sh tools/cuda_extra.sh)
# The versions that run on emulated GPUs. The newest JAX needs a recent PYTHON.
JAX ?= newest
CUPY ?= 14.2.0

# The tests start hundreds of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
comma := ,

EMULATED := $(VENV)-softgpu/jax-$(JAX)-cupy-$(CUPY)
GPUS := $(shell timeout 30 nvidia-smi -L 2>/dev/null | grep '^GPU')

.PHONY: run dev test test-all test-gpu test-emulated test-softgpu softgpu lint benchmark clean

run: $(VENV)/.run-$(CUDA)
	@$(BIN)/python -m jaxcomm.test_install $(ARGS)

dev: $(VENV)/.dev-$(CUDA)

# There are more processes than cores, because many tests wait for a planted hang. The tests of a
# file share fixtures and compiled programs, so they stay together.
test: dev
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder \
	  -m '$(or $(MARKS),not gpu and not slow)' $(ARGS)

test-all:
	$(MAKE) test MARKS='not gpu'

ifeq ($(GPUS),)
test-gpu: test-emulated
else
# One at a time, as the tests share the cards.
test-gpu: dev
	$(BIN)/python -m pytest -m '$(or $(MARKS),gpu)' tests/gpu $(ARGS)
endif

test-emulated: softgpu
	JAXCOMM_TEST_EVERYTHING=1 $(EMULATED)/bin/python -m pytest --numprocesses 4 --dist loadgroup \
	  -m '$(or $(MARKS),gpu)' tests/gpu $(ARGS)

# The emulator's own tests. The flags have as much as possible done in PTX.
test-softgpu: softgpu
	tools/softgpu/run -- $(EMULATED)/bin/python tools/softgpu/cupy/smoke.py
	XLA_FLAGS='--xla_gpu_enable_triton_gemm=true --xla_gpu_enable_cub_radix_sort=false --xla_gpu_enable_command_buffer=' \
	  tools/softgpu/run --gpus H100 -- $(EMULATED)/bin/python -m pytest tools/softgpu/ptx/tests

softgpu: $(EMULATED)/.ready
	@$(MAKE) -s -C tools/softgpu -j$(shell nproc) BUILD="$$(realpath $(VENV)-softgpu/build)"

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: dev
	$(BIN)/python -m tools.benchmark $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-softgpu build dist jaxcomm.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run-$(CUDA): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(CUDA),[$(CUDA)])'
	@touch $@

$(VENV)/.dev-$(CUDA): pyproject.toml tools/constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -c tools/constraints.txt \
	  --editable '.[dev$(if $(CUDA),$(comma)$(CUDA))]'
	@touch $@

$(EMULATED)/.ready: pyproject.toml tools/softgpu/setup
	PYTHON="$(PYTHON)" CUPY=$(CUPY) SOFTGPU_BUILD=$(VENV)-softgpu/build tools/softgpu/setup $(@D) $(JAX) \
	  --editable . jsonschema psutil pytest pytest-xdist
	@touch $@
