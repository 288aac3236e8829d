PYTHON ?= python3
BIN := .venv/bin

# Compiling every installed module takes longer than the installation. Python caches those that are used, if it may.
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test gpu-check

demo: .venv/installed
	$(BIN)/python scripts/generate.py data/demo.txt --overwrite
	$(BIN)/python scripts/preprocess.py data/demo.txt --out data/demo --overwrite
	$(BIN)/python scripts/train.py --data data/demo --trials 1

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest -n 2 --dist worksteal

# Uses the current python and installs nothing. It fails at once where there is no GPU, and does not skip.
gpu-check:
	python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check needs a CUDA device, and torch finds none.')"
	python -m pytest tests/gpu/test_on_a_gpu.py
	python -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg constraints.txt | $(BIN)/python
	$(PIP_INSTALL) .
	touch $@

.venv/installed-dev: setup.cfg constraints.txt | $(BIN)/python
	$(PIP_INSTALL) '.[dev]'
	touch $@ .venv/installed
