PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/python scripts/demo.py

test: install
	$(BIN)/python -m pytest -n auto --maxprocesses 8

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fusionbackend
	$(BIN)/mypy scripts

# mypy finds the package only in a strict editable install, which must be redone to see new files.
install: $(VENV)/dependencies
	$(BIN)/pip install -q --no-deps --no-build-isolation -e . --config-settings editable_mode=strict

$(VENV)/dependencies: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
