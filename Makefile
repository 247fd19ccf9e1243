# Each target does its own set-up. DEMO_FLAGS, BENCH_FLAGS and TEST_FLAGS go to the programs.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
LOCK := requirements-dev.lock
STAMP := $(VENV)/.setup-done
ACCELERATOR := import torch; print("cuda" if torch.cuda.is_available() else "cpu")

.PHONY: setup bench demo test lint lock azurite

setup: $(STAMP)

demo: setup
	$(BIN)/python examples/demo.py $(DEMO_FLAGS)

bench: setup
	$(BIN)/python benchmarks/run.py $(BENCH_FLAGS)

# The tests start hundreds of processes, which need not each compile the package.
test: setup
	$(BIN)/python -m compileall -q stoke_like tests/contract
	$(BIN)/python -m pytest $(TEST_FLAGS)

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
# look for torch, and an isolated build would fetch another one.
$(STAMP): $(LOCK) pyproject.toml | $(BIN)/pip
	$(PIP) install --constraint $(LOCK) torch==2.13.0 numpy setuptools wheel
	DS_ACCELERATOR=$$($(BIN)/python -c '$(ACCELERATOR)') \
	  $(PIP) install --no-build-isolation --requirement $(LOCK)
	$(PIP) install --no-build-isolation --no-deps --editable .
	$(BIN)/stoke-like install-horovod
	touch $@
