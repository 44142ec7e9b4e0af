PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu-check gpu-recipe

demo: $(VENV)/.core
	$(BIN)/python -m art_s2o.demo demo-output

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu_check

DATA ?= cifar10
gpu-recipe: $(VENV)/.core
	$(BIN)/art-s2o train quick-gpu --data '$(DATA)' --device cuda --out runs/quick-gpu
	$(BIN)/art-s2o evaluate runs/quick-gpu --attacks standard --no-curve --batch-size 1000
	$(BIN)/art-s2o export runs/quick-gpu --name ArtS2O2027Quick --dataset cifar10
	$(BIN)/art-s2o compare runs/quick-gpu --dataset cifar10 --format markdown --plot runs/quick-gpu/compare.png

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ $(VENV)/.core
