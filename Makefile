PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: build dev test lint clean

# Sets up the environment, and recompiles the modules that changed.
build: $(VENV)/installed
	@$(BIN)/python setup.py --quiet build_ext --inplace
	@$(BIN)/python -m compileall -q src

# The compiler stays in the environment, for later rebuilds.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile 'setuptools>=77' 'Cython>=3.3,<4'
	$(BIN)/pip install --quiet --no-compile --no-build-isolation --editable .
	@touch $@

# Adds what the tests and the linters need.
dev: $(VENV)/installed-dev

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[dev]'
	@touch $@

test: build dev
	$(BIN)/pytest -n auto --maxprocesses 4

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build src/*.egg-info
	find src -name '*.so' -delete
