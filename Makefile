# Every target sets up what it needs. Nothing is installed outside .venv and .venv-bench.
PYTHON ?= python3
# The newest JAX needs a newer Python than Ferrule does, so the benchmarks take the newest at hand.
BENCH_PYTHON ?= $(shell for p in python3.15 python3.14 python3.13 python3.12 $(PYTHON); do \
	$$p -c '' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin

.PHONY: demo test lint bench clean

demo: .venv/has-demo
	$(BIN)/python examples/spiking_digits.py

test: .venv/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/has-jax
	.venv-bench/bin/python benchmarks/compare.py $(ARGS)

clean:
	rm -rf .venv .venv-bench out

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

.venv-bench/has-jax: pyproject.toml
	$(BENCH_PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --upgrade jax --editable .
	touch $@
