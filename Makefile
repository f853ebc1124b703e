PYTHON ?= python3
BIN := .venv/bin
ARGS ?=

.PHONY: install train test lint bench gpu-check test-vllm

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

train: install
	$(BIN)/specrl train $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -m 'not vllm' $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.peers $(ARGS)

# Installs nothing, so that it runs with no network: it uses .venv if there is one, else PYTHON.
GPU_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m pytest tests/kernels/test_triton*.py tests/engine/test_graphs.py
	$(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)
