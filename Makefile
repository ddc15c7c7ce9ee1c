PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= .venv-lowest
ENGINES ?= .venv-engines
PYTEST := pytest -n 2 --dist worksteal

.PHONY: demo quick test test-libraries test-engines test-lowest lint docs bench drill fuzz gpu-check

demo: $(VENV)/.installed
	$(BIN)/trainkeel demo

quick: lint
	$(BIN)/$(PYTEST) -m "not slow" $(ARGS)

test: lint
	$(BIN)/python -m compileall -q src  # once, and not in each process that a test starts
	$(BIN)/$(PYTEST) $(ARGS)

test-libraries: $(VENV)/.libraries
	$(BIN)/$(PYTEST) tests/libraries $(ARGS)

test-engines: $(ENGINES)/.ready
	PATH="$(abspath $(ENGINES))/bin:$$PATH" $(PYTEST) tests/engines $(ARGS)

# Each `name>=version` in pyproject.toml, as `name==version`.
BOUNDS = $(subst >=,==,$(shell grep -oE '[[:alnum:]_.-]+>=[0-9.]+' pyproject.toml))
TORCH ?= $(filter torch==%,$(BOUNDS))

# Several of the oldest versions have no wheels for a later Python. pip installs torch, so that
# its settings choose the build. uv installs the rest, over which pip backtracks for minutes.
test-lowest: PYTHON = python3.11
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	printf '%s\n' $(TORCH) $(filter-out torch==%,$(BOUNDS)) > $(LOWEST)/bounds.txt
	$(LOWEST)/bin/pip install --quiet --no-compile uv $(TORCH)
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/bounds.txt \
		--editable ".[dev]"
	$(LOWEST)/bin/$(PYTEST) $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.ready
	$(BIN)/mkdocs build

bench: $(VENV)/.ready
	@$(BIN)/python -m benchmarks.bench $(ARGS)

drill: $(VENV)/.ready
	$(BIN)/python benchmarks/drill $(ARGS)

# With the Python that has PyTorch for the accelerator. It installs nothing, so it needs no network.
gpu-check:
	PYTHONPATH=src:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.device_check $(ARGS)

fuzz: $(VENV)/.ready
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

# The package alone, as a user has it.
$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# The package with its extras and the developers' tools.
$(VENV)/.ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ $(VENV)/.installed

$(VENV)/.libraries: $(VENV)/.ready
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test-libraries]"
	touch $@

# LAMMPS with ML-IAP is on conda-forge, and TorchSim needs Python 3.12.
$(ENGINES)/.ready: pyproject.toml
	micromamba create --quiet --yes --prefix $(abspath $(ENGINES)) --channel conda-forge pip \
		'lammps=2025.07.22=cpu_py312*openmpi*' 'pytorch=2.13.0=cpu*'
	$(ENGINES)/bin/pip install --quiet --editable ".[torchsim]" hypothesis pytest pytest-xdist
	touch $@

SUPPORTED = $(shell sed -n 's/.*Python :: \(3\.[0-9]*\).*/\1/p' pyproject.toml)
FOUND = $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')

$(BIN)/pip:
	$(if $(filter $(SUPPORTED),$(FOUND)),,$(error $(PYTHON) is $(or $(FOUND),missing), and \
		trainkeel needs one of $(SUPPORTED). Name another, as in `make demo PYTHON=python3.13`))
	$(PYTHON) -m venv $(VENV)
