PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu check setup

demo: setup
	$(BIN)/fire-train recipe=restormer_gauss preset=demo

test: setup
	$(BIN)/pytest -n 2 --dist worksteal

gpu: setup
	$(BIN)/python -m benchmarks.gpu $(ARGS)

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
