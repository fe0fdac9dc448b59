PYTHON ?= python3
comma := ,
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench

demo: .venv/.installed
	$(BIN)/latentstore demo

# Each test process gets one thread, so that two of them do not fight over the cores.
test: .venv/.installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-test .venv-bench/.installed
	$(BIN)/python tools/bench.py $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "latentstore needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# decord has wheels for x86-64 Linux only; elsewhere its tests are skipped.
.venv/.installed-test: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[test,ray$(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(comma)decord)]'
	@touch $@ .venv/.installed

# The peers go beside .venv, so that they cannot move its pinned versions.
.venv-bench/.installed: tools/bench-requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv-bench --requirement $<
	@touch $@
