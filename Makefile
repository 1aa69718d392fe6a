PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2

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

# One thread for each worker, so that they do not compete for cores. Tests of threaded code set their own count.
test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/mkdocs build --strict

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)
