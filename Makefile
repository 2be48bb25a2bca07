PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: build test lint clean

# Sets up the environment, and recompiles the modules that changed.
build: $(VENV)/installed
	@$(BIN)/python setup.py --quiet build_ext --inplace
	@$(BIN)/python -m compileall -q src

# Tools come first, so that one build serves both the install and later rebuilds.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'setuptools>=77' 'Cython>=3.1,<4'
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[dev]'
	@touch $@

test: build
	$(BIN)/pytest

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build src/*.egg-info
	find src -name '*.so' -delete
