PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test check

install: .venv/installed

run: install
	$(BIN)/gpufleet up --demo $(ARGS)

# Most tests wait on other processes, so two run at a time. Those processes start faster from bytecode.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q fleet gpufleet scheduler trainer worker
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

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
