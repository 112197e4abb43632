PYTHON ?= python3
BIN := .venv/bin
# One more process than cores, as the tests of faults mostly wait.
PARALLEL := --numprocesses=$(shell echo $$(($$(getconf _NPROCESSORS_ONLN) + 1))) --maxprocesses=4 --dist=loadfile --no-loadscope-reorder
# scripts/ensure-redis may put a conda-forge Redis here.
export PATH := $(PATH):$(CURDIR)/.venv/redis/bin

.PHONY: run install test gpu-check lint proto constraints

run: .venv/installed  ## Serve. Pass flags as ARGS="--decode 2 --prefill 1".
	exec $(BIN)/baton up $(ARGS)

install: .venv/installed

test: .venv/installed-dev
	scripts/ensure-redis
	scripts/ensure-chromium
	scripts/ensure-deploy-tools
	$(BIN)/python -m pytest $(PARALLEL) $(ARGS)

# It installs nothing. It uses .venv if `make test` or `make lint` has set that up, and otherwise PYTHON.
gpu-check: GPU_PYTHON = $(if $(wildcard .venv/installed-dev),$(BIN)/python,$(PYTHON))
gpu-check: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check:  ## The GPU tests, then the GPU benchmark. Pass it flags as ARGS="--json figures.json".
	@$(GPU_PYTHON) -c 'import sys; from baton.gpus import count_here; count, lack = count_here(); count or sys.exit(f"error: make gpu-check needs a GPU, but {lack}.")'
	$(GPU_PYTHON) -m pytest $(PARALLEL) --dist=load -m 'gpu or on_any_device' tests/model_engine/device tests/e2e/test_devices.py tests/e2e/test_parallel.py; \
	tests=$$?; $(GPU_PYTHON) benchmarks/gpu.py $(ARGS) && exit $$tests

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
