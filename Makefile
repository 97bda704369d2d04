MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
VENV ?= .venv
# TORCH=cpu takes torch from PyTorch's own index, without the gigabytes of CUDA that PyPI's brings.
TORCH ?=
TORCH_INDEX ?= $(if $(TORCH),https://download.pytorch.org/whl/$(TORCH))
BIN := $(VENV)/bin
IN_VENV := PATH="$(abspath $(BIN)):$$PATH"
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: serve test test-slow lint sanitize gpu test-gpu bench-gpu

# ARGS goes to the command, as in: make serve ARGS="--port 9000"
serve: $(VENV)/.installed
	exec $(BIN)/surefoot serve "$(MODEL)" $(ARGS)

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow and not thorough" $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m "slow or thorough" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# This builds kernels of its own, so an environment that has the tools is left as it is.
sanitize: $(if $(wildcard $(BIN)/pytest),,$(VENV)/.installed-dev)
	$(IN_VENV) scripts/sanitize.sh $(ARGS)

# These build and install nothing. They need a Python with the dependencies, Triton and pytest: that
# of the environment if there is one, or else PYTHON.
gpu:
	$(IN_VENV) $(PYTHON) scripts/gpu/run.py $(ARGS)

test-gpu:
	$(IN_VENV) TRITON_INTERPRET=0 PYTHONPATH="$(abspath src):$$PYTHONPATH" \
		$(PYTHON) -m pytest --numprocesses auto --maxprocesses 8 tests/backends/cuda $(ARGS)

bench-gpu:
	$(IN_VENV) $(PYTHON) scripts/gpu/run.py --no-tests $(ARGS)

$(BIN)/pip:
	@$(PYTHON) scripts/check_tools.py
	$(PYTHON) -m venv $(VENV)

# The build tools live in the environment, so that a rebuild compiles only what has changed.
# Only torch itself comes from its index, which may lack the pinned versions of its dependencies.
$(VENV)/.installed: pyproject.toml constraints.txt $(wildcard csrc/*.txt csrc/*/*) | $(BIN)/pip
	@echo "Installing the dependencies and building the kernels. The first time takes a few minutes."
ifneq ($(TORCH_INDEX),)
	$(PIP) --no-deps --index-url $(TORCH_INDEX) torch
else ifeq ($(wildcard $(VENV)/lib/*/site-packages/torch),)
	@echo "PyPI's torch brings gigabytes of CUDA. Without an NVIDIA GPU, stop and add TORCH=cpu."
endif
	$(PIP) scikit-build-core nanobind cmake ninja
	$(IN_VENV) $(PIP) --no-build-isolation --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(IN_VENV) $(PIP) --no-build-isolation --editable ".[dev]"
	touch $@
