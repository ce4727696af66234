# Every target sets up what it needs. Nothing is installed outside .venv and .venv-bench.
PYTHON ?= python3
# The newest JAX needs a newer Python than Ferrule does, so the benchmarks take the newest at hand.
NEWER_PYTHONS = $(foreach minor,15 14 13 12,python3.$(minor) \
	$(wildcard $(shell pyenv root 2>/dev/null)/versions/3.$(minor).*/bin/python))
BENCH_PYTHON ?= $(shell for p in $(NEWER_PYTHONS) $(PYTHON); do \
	$$p -c '' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
BENCH := .venv-bench/bin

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

bench: .venv-bench/has-peers
	mkdir -p out
	$(BENCH)/python benchmarks/compare.py --rounds 5 --json out/workloads.json
	$(BENCH)/python benchmarks/compare.py --rounds 5 --json out/more_workloads.json \
		--source benchmarks/more_workloads.py
	$(BENCH)/python benchmarks/chart.py out/speed.png out/workloads.json out/more_workloads.json
	$(BENCH)/python benchmarks/overheads.py
	$(BENCH)/python benchmarks/many_sizes.py
	$(BENCH)/python benchmarks/kernel_calls.py
	$(BENCH)/mpiexec -n 2 $(BENCH)/python benchmarks/mpi_allreduce.py
	$(BENCH)/mpiexec -n 2 $(BENCH)/python benchmarks/mpi_scaling.py

clean:
	rm -rf .venv .venv-bench out

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

.venv-bench/has-peers: pyproject.toml
	$(BENCH_PYTHON) -m venv .venv-bench
	$(BENCH)/python -m pip install --quiet --upgrade jax matplotlib mpich numba --editable ".[mpi]"
	touch $@
