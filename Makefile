PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' requirements-dev.txt)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	@# Beside the environment, not in it: with a CPU build of torch it would break the import of TorchMetrics.
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/vision torchvision==0.28.0
	touch $@

demo: .venv/ready
	$(BIN)/python -m exactmetrics.demo

test: .venv/ready
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/mkdocs build --strict

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)
