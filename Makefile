PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

NEWEST := $(VENV)-newest
# The tests that lean most on the internals of torch, Triton and transformers.
NEWEST_TESTS := tests/splitter tests/lowering/frontend tests/lowering/recording \
	$(addprefix tests/backend/,test_autoload.py test_extend.py reporting/test_reports.py reporting/test_findings.py compiling/test_fallback_runners.py) \
	$(addprefix tests/backend/runtime/,test_autograd.py test_changing_tensors.py test_non_finite.py) \
	$(addprefix tests/models/,test_training_loops.py test_model_families.py)

.PHONY: demo test test-newest lint install

demo: install
	$(BIN)/python scripts/demo.py

test: install
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

test-newest: $(NEWEST)/dependencies
	$(NEWEST)/bin/pip install -q --no-deps --no-build-isolation --force-reinstall .
	$(NEWEST)/bin/pytest -n auto --maxprocesses 8 --dist worksteal -k "not padded-dynamic and not changing_lengths" $(NEWEST_TESTS)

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

$(NEWEST)/dependencies: pyproject.toml
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install -q --no-compile torch transformers accelerate peft networkx pytest pytest-xdist "setuptools>=77"
	touch $@
