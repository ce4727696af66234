# Every target sets up what it needs. Nothing is installed outside the .venv* folders.
PYTHON ?= python3
# The newest JAX and PyMC need a newer Python than Ferrule does, so they take the newest at hand.
NEWER_PYTHONS = $(foreach minor,15 14 13 12,python3.$(minor) \
	$(wildcard $(shell pyenv root 2>/dev/null)/versions/3.$(minor).*/bin/python))
NEWEST_PYTHON ?= $(shell for p in $(NEWER_PYTHONS) $(PYTHON); do \
	$$p -c '' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
BENCH := .venv-bench/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
PYTEST := -m pytest -q -n auto --maxprocesses 4 $(ARGS)
IN_FENICS := micromamba run --prefix $(CURDIR)/.venv-fenics

.PHONY: demo test test-slow test-all test-clang-wheel test-newest test-torch test-tensorflow test-fenics \
	test-windows test-windows-system test-arm test-gpu test-gpu-compiler fuzz fuzz-c fuzz-python \
	test-openmpi accuracy faults lint docs bench bench-gpu clean

demo: .venv/has-demo
	$(BIN)/python examples/spiking_digits.py

test: .venv/has-test
	$(BIN)/python $(PYTEST) -m "not slow"

test-slow: .venv/has-test
	$(BIN)/python $(PYTEST) -m slow

test-all: test-slow test-openmpi test-clang-wheel test-newest test-torch test-tensorflow test-fenics

test-openmpi: .venv/has-test .venv-openmpi/has-openmpi
	MPI4PY_MPIABI=openmpi LD_LIBRARY_PATH=$(CURDIR)/.venv-openmpi/lib \
		MPIEXEC=$(CURDIR)/.venv-openmpi/bin/mpiexec \
		$(BIN)/python -m pytest -q $(ARGS) tests/mpi_jobs tests/xla/test_messages.py

test-clang-wheel: .venv/has-test .venv/has-clang
	$(BIN)/python -m pytest -q $(ARGS) tests/frameworks/clang_wheel_tests

test-newest: .venv-newest/has-frameworks
	.venv-newest/bin/python $(PYTEST) tests/xla tests/bridges tests/fuzz/test_in_jax.py \
		tests/frameworks/jax_tests tests/frameworks/pytensor_tests

test-torch test-tensorflow: test-%: .venv-%/has-framework
	.venv-$*/bin/python $(PYTEST) tests/frameworks/$*_tests

test-fenics: .venv-fenics/has-fenics
	$(IN_FENICS) python -m pytest -q $(ARGS) tests/frameworks/fenics_tests

ON_WINDOWS ?= $(addprefix tests/,compiler control core effects export foreign frontends jitting linalg \
	native process test_jit.py test_stored_data.py bridges/test_accelerate.py)
# Reading a kernel's source takes clang, which that Python lacks.
test-windows: .venv-windows/has-extras
	tools/windows_python.sh -m pytest -q -m "not slow" --ignore tests/foreign/test_source.py \
		$(ARGS) $(ON_WINDOWS)

test-windows-system: .venv-windows/has-python
	tools/windows_python.sh -m pytest -q -m "not slow" $(ARGS) tests/native/test_pool.py \
		$(patsubst %,tests/process/test_%.py,windows conventions disk_cache limits scratch signals)

ON_ARM ?= tests/compiler tests/native tests/linalg/test_small_matrices.py \
	tests/process/test_conventions.py
test-arm: .venv-arm/has-python
	tools/arm_python.sh -m pytest -q -m "not slow" $(ARGS) $(ON_ARM)

test-gpu: .venv-gpu/has-cuda
	.venv-gpu/bin/python -m pytest -q $(ARGS) tests/gpu

test-gpu-compiler: .venv-gpu-compiler/has-plugin
	.venv-gpu-compiler/bin/python $(PYTEST) tests/frameworks/gpu_compiler_tests

SEEDS ?= 0 20000
fuzz: .venv/has-test
	cd tests && ../$(BIN)/python -m fuzz $(SEEDS)

ROUTINES ?= 0 2000
fuzz-c: .venv/has-test
	cd tests && ../$(BIN)/python -m fuzz.c_routines $(ROUTINES)

PROGRAMS ?= 0 10000
fuzz-python: .venv/has-test
	$(BIN)/python tests/frontends/fuzz_python.py $(PROGRAMS) $(ARGS)

accuracy: .venv/has-test
	cd tests && ../$(BIN)/python -m accuracy $(ARGS)

faults: .venv/has-test
	$(BIN)/python tools/plant_faults.py

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-docs
	$(BIN)/mkdocs build --strict

# NPBENCH is the path of a checkout of spcl/npbench. Without it, that suite is left out.
bench: .venv-bench/has-peers .venv-fenics/has-fenics
	mkdir -p out
	$(if $(NPBENCH),$(BENCH)/python benchmarks/npbench.py "$(NPBENCH)" --json out/npbench.json)
	$(BENCH)/python benchmarks/compare.py --rounds 1 --json out/workloads.json
	$(BENCH)/python benchmarks/compare.py --rounds 1 --json out/more_workloads.json \
		--source benchmarks/more_workloads.py
	$(BENCH)/python benchmarks/chart.py out/speed.png out/workloads.json out/more_workloads.json
	$(BENCH)/python benchmarks/compare.py --rounds 2 --backend xla
	$(BENCH)/python benchmarks/compare.py --rounds 2 --source benchmarks/convolutions.py
	$(BENCH)/python benchmarks/compare.py --rounds 1 --source benchmarks/dense.py
	$(BENCH)/python benchmarks/products.py
	$(BENCH)/python benchmarks/threads.py
	$(BENCH)/python benchmarks/loop_gradients.py
	$(BENCH)/python benchmarks/overheads.py
	$(BENCH)/python benchmarks/many_sizes.py
	$(BENCH)/python benchmarks/kernel_calls.py
	$(BENCH)/python benchmarks/library_routines.py
	$(BENCH)/python benchmarks/from_source.py
	$(BENCH)/python benchmarks/exported.py
	$(BENCH)/python benchmarks/science.py
	$(BENCH)/python benchmarks/ode.py
	$(BENCH)/python benchmarks/stiff.py
	$(BENCH)/python benchmarks/sparse.py
	$(BENCH)/python benchmarks/to_jax.py
	$(BENCH)/python benchmarks/libraries.py
	$(BENCH)/python benchmarks/pymc_gradients.py
	$(IN_FENICS) python benchmarks/fem.py
	$(BENCH)/mpiexec -n 2 $(BENCH)/python benchmarks/mpi_allreduce.py
	$(BENCH)/mpiexec -n 2 $(BENCH)/python benchmarks/mpi_scaling.py

bench-gpu: .venv-gpu/has-cuda
	.venv-gpu/bin/python benchmarks/gpu.py

clean:
	rm -rf .venv .venv-* out

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable ".[$*]"
	touch $@

# Only the library and its launcher, which would overwrite MPICH's in .venv.
.venv-openmpi/has-openmpi: constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --ignore-installed --prefix $(@D) openmpi
	touch $@

.venv-newest/has-frameworks: pyproject.toml constraints.txt
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python $(INSTALL) --upgrade jax pymc optax flax blackjax \
		diffrax numpyro --editable ".[test,pytensor]"
	touch $@

.venv-%/has-framework: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python $(INSTALL) pytest pytest-xdist $(FRAMEWORK_$*) --editable .
	touch $@
FRAMEWORK_torch := torch
FRAMEWORK_tensorflow := tensorflow-cpu

.venv-fenics/has-fenics: pyproject.toml constraints.txt
	test -d .venv-fenics || micromamba create --yes --quiet --prefix $(CURDIR)/.venv-fenics \
		--channel conda-forge fenics-dolfinx=0.11 python=3.13 matplotlib-base scipy pip
	$(IN_FENICS) python $(INSTALL) pytest --editable ".[xla]"
	touch $@

# A Python for another platform, into which this machine's pip puts that platform's wheels.
OTHER_PYTHON = rm -rf $(@D) && CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet \
	--prefix $(CURDIR)/$(@D)/python --channel conda-forge python=3.11
OTHER_WHEELS = $(BIN)/python -c 'import tomllib as t; project = t.load(open("pyproject.toml", "rb")); \
	print(*project["project"]["dependencies"], sep="\n")' > $(@D)/requirements.txt && \
	$(BIN)/python $(INSTALL) --upgrade --python-version 3.11 --only-binary :all: \
	--requirement $(@D)/requirements.txt pytest mpmath

.venv-windows/has-python: pyproject.toml constraints.txt | $(BIN)/python
	$(OTHER_PYTHON) --platform win-64 m2w64-gcc m2w64-gcc-fortran
	$(OTHER_WHEELS) colorama --no-compile --platform win_amd64 --target $(@D)/python/Lib/site-packages
	touch $@

.venv-windows/has-extras: .venv-windows/has-python
	$(BIN)/python $(INSTALL) --upgrade --python-version 3.11 --no-deps --no-compile \
		--platform win_amd64 --target $(@D)/python/Lib/site-packages jax jaxlib ml_dtypes numba
	touch $@

.venv-arm/has-python: pyproject.toml constraints.txt | $(BIN)/python
	$(OTHER_PYTHON) --platform linux-aarch64
	$(OTHER_WHEELS) --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		--target $(@D)/python/lib/python3.11/site-packages
	touch $@

.venv-gpu/has-cuda: pyproject.toml constraints.txt
	$(NEWEST_PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python $(INSTALL) pytest numba --editable ".[cuda]"
	touch $@

.venv-gpu-compiler/has-plugin: pyproject.toml constraints.txt
	$(NEWEST_PYTHON) -m venv .venv-gpu-compiler
	.venv-gpu-compiler/bin/python $(INSTALL) pytest pytest-xdist "jax[cuda13-local]" \
		nvidia-cuda-nvcc nvidia-cuda-nvrtc cuda-bindings --editable .
	touch $@

.venv-bench/has-peers: pyproject.toml benchmarks/libraries.txt
	$(NEWEST_PYTHON) -m venv .venv-bench
	$(BENCH)/python -m pip install --quiet --upgrade jax matplotlib mpich numba pymc \
		--editable ".[mpi]"
	$(BENCH)/python -m pip install --quiet --no-deps --requirement benchmarks/libraries.txt
	touch $@
