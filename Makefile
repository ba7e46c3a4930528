PYTHON ?= python3
BIN := .venv/bin
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path('purelib'))

.PHONY: install quickstart lint test test-all test-asteroid test-gpu benchmark

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

quickstart: install
	$(BIN)/jointnet train quickstart --out runs/quickstart

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -m "not slow"

test-all: lint test-asteroid
	$(BIN)/pytest

# Asteroid pins old libraries, so it gets an environment that is laid over the project's and shares its torch.
.venv-asteroid/installed: .venv/installed
	$(BIN)/python -m venv --clear .venv-asteroid
	$(BIN)/python -c "$(SITE_PACKAGES)" > "$$(.venv-asteroid/bin/python -c "$(SITE_PACKAGES)")/project.pth"
	.venv-asteroid/bin/python -m pip install --quiet --editable ".[asteroid]"
	touch $@

test-asteroid: .venv-asteroid/installed
	.venv-asteroid/bin/python -m pytest tests/model/test_contract.py tests/extract/test_asteroid.py -k asteroid

test-gpu: install
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA GPU')"
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/run.py --device cuda
	$(BIN)/python benchmarks/throughput.py --device cuda
	$(BIN)/python benchmarks/throughput.py --device cuda --compile=true

benchmark: install
	$(BIN)/python benchmarks/run.py
