PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test docs bench drill

demo: $(VENV)/.ready
	$(BIN)/trainkeel demo

test: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q src  # once, and not in each process that a test starts
	$(BIN)/pytest -n 2 --dist worksteal

docs: $(VENV)/.ready
	$(BIN)/mkdocs build

bench: $(VENV)/.ready
	@$(BIN)/python -m benchmarks.bench $(ARGS)

drill: $(VENV)/.ready
	$(BIN)/python benchmarks/drill $(ARGS)

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
