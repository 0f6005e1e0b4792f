PYTHON ?= python$(shell cat .python-version)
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
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Python 3.14 is needed. Delete .venv and try again.")'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
