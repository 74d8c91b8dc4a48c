PYTHON ?= python3
BIN := .venv/bin
LAUNCH := $(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no

FLOORS := .venv/floors
FLOOR_TESTS := $(addprefix tests/test_,training.py resume.py models.py recipes.py recipe_settings.py)

.PHONY: demo gpu-check test test-floors lint

demo: .venv/installed
	$(LAUNCH) recipes/alpaca_7b.py --config recipes/demo.yaml
	$(BIN)/srt report runs/demo

gpu-check: .venv/installed
	$(BIN)/python benchmarks/gpu_check.py

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2

test-floors: .venv/installed-dev $(FLOORS)/installed
	PYTHONPATH=$(abspath $(FLOORS)) $(BIN)/pytest -q -n 2 $(FLOOR_TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[all]'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

# The oldest releases, laid over the tested ones. TRL 1.15's loss runs only on a GPU, so it gets 1.16's CPU kernel.
$(FLOORS)/installed: constraints-floors.txt | .venv/installed-dev
	rm -rf $(FLOORS)
	$(BIN)/pip install -q --no-deps --target $(FLOORS) -r constraints-floors.txt
	$(BIN)/pip install -q --no-deps --no-compile --target $(FLOORS)/next trl==1.16.0
	cp $(FLOORS)/next/trl/kernels/*.py $(FLOORS)/trl/kernels
	echo 'selective_log_softmax_and_entropy = None' >> $(FLOORS)/trl/kernels/__init__.py
	touch $@
