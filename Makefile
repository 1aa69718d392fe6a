PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2
GPU_PYTHON ?= $(BIN)/python
GPU_WORKERS ?= 4

.PHONY: demo test test-sanitizers test-standin test-oldest test-newest lint docs bench gpu always

# The package and what it depends on. The C extension is built along with it, where there is a compiler.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' requirements-dev.txt)
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/ready: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	@# Beside the environment, not in it: with a CPU build of torch it would break the import of TorchMetrics.
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/vision torchvision==0.28.0
	touch $@

EXTENSION := exactmetrics/kernels/_compiled*.so

# The C extension, when it is missing or out of date. Older builds go first, so that none can stand in for one that fails.
.venv/built: .venv/ready setup.py $(wildcard exactmetrics/kernels/csrc/*) $(if $(wildcard $(EXTENSION)),,always)
	rm -f $(EXTENSION) build/lib*/$(EXTENSION)
	$(BIN)/python setup.py --quiet build_ext --inplace
	@ls $(EXTENSION) > /dev/null 2>&1 || echo "Going on without the C extension."
	touch $@

demo: .venv/installed
	$(BIN)/python -m exactmetrics.demo

# One thread for each worker, so that they do not compete for cores. Tests of threaded code set their own count.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal
HAS_STANDIN = $(BIN)/python -c "import sys, tests.devices.standin as standin; sys.exit(standin.why_unavailable())"

# Without ARGS, the device tests follow, wherever their stand-in works, and then the sanitizers.
test: .venv/built
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,if $(HAS_STANDIN); then $(MAKE) test-standin; fi)
	$(if $(ARGS),,$(BIN)/python -m tests.kernels.sanitizers)

test-sanitizers: .venv/ready
	$(BIN)/python -m tests.kernels.sanitizers $(ARGS)

# The stand-in for a GPU changes torch for good, so each kind of device needs processes of its own.
test-standin: .venv/built
	$(PYTEST) --standin=cuda tests/devices
	$(PYTEST) --standin=mps tests/devices

# The tests in an environment of their own, with the oldest versions that pyproject.toml allows (pass PYTHON=python3.10),
# or with the newest releases of torch, TorchMetrics and Lightning. uv resolves these far faster than pip.
test-oldest test-newest: BIN = .venv-$*/bin
test-oldest test-newest: test-%:
	$(PYTHON) -m venv .venv-$*
	$(BIN)/pip install --quiet uv
	$(BIN)/python tests/versions.py $* | $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --upgrade --requirement - --editable .
	$(PYTEST) $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/zensical build --strict --clean

bench: .venv/built
	$(BIN)/python -m benchmarks $(ARGS)

# Without a GPU every test would be skipped, so that is an error.
gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/built)
	@$(GPU_PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest --quiet --numprocesses $(GPU_WORKERS) --dist worksteal tests/devices
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)
