# Each target sets up the environment .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu lint wheel check-wheel install

demo: .venv/runtime
	$(BIN)/distmono run jobs/family.yaml --out runs/family --overwrite

# The tests start hundreds of Python processes, which share bytecode and must not spin when idle.
# One thread a worker: on shared cores, threads that wait for each other are ten times slower.
test: install
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
		$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# With no GPU these tests would pass on their stand-in, so it first asks for one.
test-gpu: install
	$(BIN)/python -c 'from distmono.core import devices; print(devices.every("cuda"))'
	$(BIN)/pytest tests/backends

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: install
	rm -rf build dist
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

check-wheel: install
	$(BIN)/python tests/check_wheel.py dist/*.whl

install: .venv/tools

.venv/runtime: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "distmono needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@echo "Installing distmono and its dependencies, which takes a few minutes the first time"
	$(INSTALL) torch
	$(INSTALL) --editable .
	@touch $@

.venv/tools: .venv/runtime
	$(INSTALL) --editable '.[dev]'
	@touch $@
