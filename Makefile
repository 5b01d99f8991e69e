PYTHON ?= python3
BIN := .venv/bin
# Each marks an installation: of runner alone, and with the tools for tests and lint.
INSTALLED := .venv/.installed
READY := .venv/.ready

.PHONY: run study sweep test test-slow test-gpu lint bench

run: $(INSTALLED)
	$(BIN)/python -m runner $(ARGS)

study: $(INSTALLED)
	$(BIN)/python -m runner study $(ARGS)

sweep: $(INSTALLED)
	$(BIN)/python -m runner -m +experiment=schedules $(ARGS)

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m slow $(ARGS)

test-gpu: $(READY)
	REQUIRE_GPU=1 $(BIN)/pytest -q -m gpu $(ARGS)

bench: $(READY)
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@ $(INSTALLED)
