PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test test-fast test-postgresql check

install: .venv/installed

run: install
	$(BIN)/gpufleet up --demo $(ARGS)

# Most tests wait on other processes, so several run at a time. Those processes start faster from bytecode.
PYTEST := -n 3 --dist loadfile --no-loadscope-reorder --durations 15

test: .venv/installed-dev
	$(BIN)/python -m compileall -q fleet gpufleet scheduler trainer worker benchmarks tests/simulation tests/support
	$(BIN)/pytest $(PYTEST) $(ARGS)

test-fast: .venv/installed-dev
	$(BIN)/pytest $(PYTEST) -n 2 -m "not slow" --ignore tests/e2e --ignore tests/trainer/parallel $(ARGS)

test-postgresql: .venv/installed-dev
	$(BIN)/python -m tests.support.on_postgresql $(PYTEST) -n 2 tests/fleet $(ARGS)

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "gpufleet needs Python 3.11 or later. Name one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check -r requirements.txt -e .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install --disable-pip-version-check -r requirements-dev.txt
	touch $@
