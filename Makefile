BIN := .venv/bin
READY := .venv/backends
# The backends that must work. A missing one fails the suite.
BACKENDS ?= $$(cat $(READY))
PYTEST := POLYSHARD_BACKENDS="$(BACKENDS)" $(BIN)/python -m pytest

.PHONY: setup demo lint check test bench gpu pins

setup: $(READY)

$(READY): pyproject.toml constraints.txt scripts/make_venv.py
	python3 scripts/make_venv.py

demo: setup
	$(BIN)/python examples/demo.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(PYTEST) -m "not slow and not gpu"

test: lint
	$(PYTEST)

bench: setup
	$(BIN)/python benchmarks/train_step.py
	$(BIN)/python benchmarks/train_step.py --padding
	$(BIN)/python benchmarks/attention_memory.py

# With PYTHON=..., in an environment of your own that has torch, pytest and this package's needs.
gpu: $(if $(PYTHON),,setup)
	$(or $(PYTHON),$(BIN)/python) -m pytest -m gpu tests/gpu
	PYTHONPATH=. $(or $(PYTHON),$(BIN)/python) benchmarks/attention_speed.py

# After a change to the dependencies in pyproject.toml.
pins: setup
	$(BIN)/uv pip compile pyproject.toml --extra torch --extra paddle --extra oneflow --group dev \
		--universal --python-version 3.10 --no-annotate --no-header --quiet --output-file constraints.txt
