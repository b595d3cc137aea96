PYTHON ?= python3
VENV ?= .venv
# What to install beside the project: the oldest torch that it supports, unless told otherwise.
TORCH ?= torch==2.13.0
PYTEST_ARGS ?=

BIN := $(VENV)/bin

.PHONY: demo test lint benchmark

demo: $(VENV)/.has-models
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# mypy reads the optional libraries' types too.
lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/private_names.py

benchmark: $(VENV)/.has-models
	$(BIN)/python benchmarks/engine.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each of pyproject.toml's extras.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@
