PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run sweep test test-slow lint

run: $(READY)
	$(BIN)/python -m runner $(ARGS)

sweep: $(READY)
	$(BIN)/python -m runner -m +experiment=schedules $(ARGS)

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow" $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
