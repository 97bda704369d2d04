MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: serve test lint test-gpu bench-gpu

# ARGS goes to the command, as in: make serve ARGS="--port 9000"
serve: $(VENV)/.installed
	$(BIN)/surefoot serve "$(MODEL)" $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two need no environment of their own: only a Python with torch, Triton and transformers.
test-gpu:
	$(PYTHON) tests/cuda/run.py $(ARGS)

bench-gpu:
	$(PYTHON) scripts/bench_gpu.py $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Surefoot needs Python 3.11 or newer. Name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

# The build tools live in the environment, so that a rebuild compiles only what has changed.
$(VENV)/.installed: pyproject.toml constraints.txt $(wildcard csrc/*.txt csrc/*/*) | $(BIN)/python
	@echo "Installing the dependencies and building the kernels. The first time takes a few minutes."
	$(PIP) scikit-build-core nanobind cmake ninja
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation --editable ".[dev]"
	touch $@
