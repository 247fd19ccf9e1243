# Each target does its own set-up. DEMO_FLAGS, BENCH_FLAGS and TEST_FLAGS go to the programs.
# docs/testing.md says which tests each target runs.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
LOCK := requirements-dev.lock
STAMP := $(VENV)/.setup-done
ACCELERATOR := import torch; print("cuda" if torch.cuda.is_available() else "cpu")
# The lock file's torch. Any other gets an environment of its own, through `make test-torch`.
TORCH := $(shell sed -n 's/^torch==//p' $(LOCK))
NEWEST_TORCH := 2.14.1
# The tests take optimizers from timm. It gets a folder of its own, because it imports torchvision,
# whose builds each fit one build of torch.
TIMM := 1.0.32

PYTEST := $(BIN)/python -m pytest
# Ranks spend much of their time waiting for each other, so there are more workers than 2 cores.
WORKERS ?= 3
PARALLEL = --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: setup bench demo demo-simulated-cuda check test test-simulated-cuda test-gpu test-torch \
  test-core test-zoo test-property lint lock azurite

setup: $(STAMP)

demo: setup
	$(BIN)/python examples/demo.py $(DEMO_FLAGS)

# Horovod's compiled code cannot use the simulated device.
demo-simulated-cuda: setup
	PYTHONPATH=tests $(BIN)/python -m simulated_cuda examples/demo.py --gpu --skip horovod $(DEMO_FLAGS)

bench: setup
	$(BIN)/python benchmarks/run.py $(BENCH_FLAGS)

check: WORKERS = 2
check: lint
	$(PYTEST) $(PARALLEL) tests/unit tests/contract --quick $(addprefix --backend=,$(BACKEND)) \
	  -m "not exhaustive and not gpu and not simulated_cuda" $(TEST_FLAGS)

# The tests start hundreds of processes, which need not each compile the package.
test: setup
	$(BIN)/python -m compileall -q stoke_like tests
	$(PYTEST) $(PARALLEL) -m "not exhaustive and not gpu" $(TEST_FLAGS)

test-simulated-cuda: setup
	$(PYTEST) $(PARALLEL) -m simulated_cuda $(TEST_FLAGS)

# One worker, because a case takes every GPU.
test-gpu: setup
	$(PYTEST) -m gpu $(TEST_FLAGS)

test-core: setup
	$(PYTEST) $(PARALLEL) tests/contract -m "core and not gpu and not simulated_cuda" $(TEST_FLAGS)

# One process, so that plain torch trains each architecture once for all backends.
test-zoo: setup
	$(PYTEST) tests/zoo -m zoo $(TEST_FLAGS)

# SEEDS draws for each backend, from FIRST_SEED on. One process, which keeps its ranks between draws.
test-property: SEEDS ?= 20
test-property: FIRST_SEED ?= 0
test-property: setup
	PROPERTY_SEEDS=$(FIRST_SEED)-$$(($(FIRST_SEED) + $(SEEDS) - 1)) $(PYTEST) tests/property $(TEST_FLAGS)

# A CUDA build of torch takes 5 GB, so `make test` leaves this out.
test-torch: VERSION ?= $(NEWEST_TORCH)
test-torch:
	$(MAKE) test-core VENV=.venv-torch-$(VERSION) TORCH=$(VERSION)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy stoke_like

# Azure's emulator takes a minute and 190 MB, so its tests skip until this has run.
azurite: | $(BIN)/pip
	npm install --prefix $(VENV)/azurite --no-audit --no-fund azurite@3

# torch's CUDA libraries are left out: they depend on the machine, and torch pins them itself.
lock:
	{ grep '^#' $(LOCK); \
	  $(PIP) list --format=freeze --exclude pip --exclude horovod --exclude stoke_like \
	  | grep -Ev '^(nvidia-|cuda-|triton)' | sed 's/+.*//'; } > $(LOCK).new
	mv $(LOCK).new $(LOCK)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# torch comes first, and builds are not isolated: DeepSpeed and Fairscale are source packages that
# look for torch, and an isolated build would fetch another one. setuptools may be older than
# the lock file's, because older versions of torch cap it.
$(STAMP): $(LOCK) pyproject.toml | $(BIN)/pip
	sed -e 's/^torch==.*/torch==$(TORCH)/' -e 's/^setuptools==/setuptools<=/' $(LOCK) > $(VENV)/$(LOCK)
	$(PIP) install --constraint $(VENV)/$(LOCK) torch==$(TORCH) numpy setuptools wheel
	DS_ACCELERATOR=$$($(BIN)/python -c '$(ACCELERATOR)') \
	  $(PIP) install --no-build-isolation --requirement $(VENV)/$(LOCK)
	$(PIP) install --no-build-isolation --no-deps --editable .
	$(PIP) install --no-deps --upgrade --target $(VENV)/timm timm==$(TIMM)
	$(BIN)/stoke-like install-horovod
	touch $@
