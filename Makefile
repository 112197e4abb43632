PYTHON ?= python3
BIN := .venv/bin
# scripts/ensure-redis may put a conda-forge Redis here.
export PATH := $(PATH):$(CURDIR)/.venv/redis/bin

.PHONY: run install test lint proto constraints

run: .venv/installed  ## Serve. Pass flags as ARGS="--decode 2 --prefill 1".
	exec $(BIN)/baton up $(ARGS)

install: .venv/installed

test: .venv/installed-dev
	scripts/ensure-redis
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: .venv/installed-dev
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. serving_core/messages/baton.proto

constraints:  ## Pin what .venv holds, after an upgrade there.
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch .venv/installed $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Baton needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
