"""NPBench, unchanged: each kernel on Ferrule, beside NumPy, Numba and JAX.

    python benchmarks/npbench.py FOLDER [--preset S|M] [--json FILE] [KERNEL ...]

FOLDER is a checkout of spcl/npbench. Ferrule runs two versions of each kernel: the JAX one, with
`jax` aliased to `ferrule`, and the NumPy one as it is written, through `ferrule.imperative`. Each
system has a process of its own, an empty disk cache and the same inputs.

A ratio is the time of the fastest peer whose result is right, over Ferrule's. A result is right if
it matches NumPy's by the suite's own tolerances. Where the JAX version does not do so on JAX
either, Ferrule's run of that version must match JAX's. Exits 1 unless all of Ferrule's are right.
"""

import argparse
import importlib.util
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

# Serial, with parallel array expressions, and with parallel loops.
NUMBA = ("numba_n", "numba_np", "numba_npr")
OURS = ("ferrule", "imperative")
JAX_MODULES = ("", ".numpy", ".lax", ".scipy", ".scipy.linalg", ".scipy.special")


class Kernel:
    def __init__(self, suite, name):
        self.name, self.suite = name, suite
        self.info = json.loads((suite / "bench_info" / f"{name}.json").read_text())["benchmark"]

    def path(self, version):
        folder = self.suite / "npbench/benchmarks" / self.info["relative_path"]
        return folder / f"{self.info['module_name']}{version and '_'}{version}.py"

    def load(self, version, function=None):
        """By its path, since this script's own name hides the suite's package."""
        path = self.path(version)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return getattr(module, function or self.info["func_name"])

    def arguments(self, preset):
        values = dict(self.info["parameters"][preset])
        if init := self.info.get("init"):
            np.random.seed(0)
            made = self.load("", init["func_name"])(*(values[a] for a in init["input_args"]))
            names = init["output_args"]
            values.update(zip(names, made if len(names) > 1 else [made], strict=True))
        return [values[a] for a in self.info["input_args"]]

    def written(self, arguments):
        """The positions of the arguments that the NumPy version changes, or else is said to."""
        after = copies(arguments)
        self.load("numpy")(*after)
        changed = [n for n, a in enumerate(after) if not np.array_equal(a, arguments[n])]
        return changed or list(map(self.info["input_args"].index, self.info["output_args"]))

    def matches(self, results, references):
        """Whether each reference is among the results, which versions return in different ways."""
        rtol, atol = self.info.get("rtol", 1e-5), self.info.get("atol", 1e-8)

        def close(a, b):
            return a.shape == b.shape and (
                np.allclose(b, a, rtol, atol, equal_nan=True)
                or np.linalg.norm(a - b) < self.info.get("norm_error", 1e-5) * np.linalg.norm(b)
            )

        return bool(references) and all(any(close(a, b) for a in results) for b in references)


def copies(arguments):
    return [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]


def leaves(tree):
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [np.array(tree)]


def jax_version(system, kernel, arguments):
    for part in JAX_MODULES:
        sys.modules["jax" + part] = importlib.import_module(system + part)
    top, function = sys.modules["jax"], kernel.load("jax")
    named = zip(kernel.info["input_args"], arguments, strict=True)
    given = [top.numpy.array(a) if name in kernel.info["array_args"] else a for name, a in named]
    if system == "jax":
        return lambda *xs: top.block_until_ready(function(*xs)), lambda: given
    return function, lambda: given


def numpy_version(system, kernel, arguments):
    """The function returns what it writes, and gets fresh arrays before the clock starts."""
    function, written = kernel.load(system), kernel.written(arguments)

    def run(*values):
        result = function(*values)
        return [values[n] for n in written] if result is None else result

    return run, lambda: copies(arguments) if written else arguments


def imperative_version(kernel, arguments):
    import ferrule

    function, _ = numpy_version("numpy", kernel, arguments)
    places = [n for n, a in enumerate(arguments) if isinstance(a, np.ndarray)]

    def run(*arrays):
        values = list(arguments)
        for place, array in zip(places, arrays, strict=True):
            values[place] = array.copy()
        return function(*values)

    given = [ferrule.numpy.asarray(arguments[n]) for n in places]
    return ferrule.jit(ferrule.imperative(run)), lambda: given


def measure(system, kernel, options):
    arguments = pickle.loads((options.folder / "arguments").read_bytes())
    if system == "imperative":
        function, prepare = imperative_version(kernel, arguments)
    else:
        version = jax_version if system in ("jax", "ferrule") else numpy_version
        function, prepare = version(system, kernel, arguments)

    def timed():
        given, start = prepare(), time.perf_counter()
        result = function(*given)
        return time.perf_counter() - start, result

    result, runs, start = leaves(timed()[1]), [], time.perf_counter()
    while time.perf_counter() - start < options.seconds * (1 if len(runs) >= 5 else 4):
        runs.append(timed()[0])
    (options.folder / system).write_bytes(pickle.dumps((statistics.median(runs), result)))


def apart(system, kernel, folder, options):
    """The median time and the results; or else no time, and no results."""
    env = os.environ | {"JAX_ENABLE_X64": "1", "FERRULE_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    command = [sys.executable, __file__, options.suite, kernel.name, "--system", system]
    command += ["--folder", folder, "--seconds", str(options.seconds)]
    try:
        subprocess.run(command, env=env, timeout=options.timeout, capture_output=True, check=True)
    except subprocess.SubprocessError:
        return None, []
    return pickle.loads((folder / system).read_bytes())


def compare(kernel, options):
    """The seconds that each system takes, of those whose results are right."""
    systems = ["numpy", *(v for v in NUMBA if kernel.path(v).exists()), "imperative"]
    systems += ["jax", "ferrule"] if kernel.path("jax").exists() else []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "arguments").write_bytes(pickle.dumps(kernel.arguments(options.preset)))
        runs = {system: apart(system, kernel, Path(folder), options) for system in systems}
    expected = dict.fromkeys(systems, runs["numpy"][1])
    if "jax" in runs and not any(kernel.matches(runs[s][1], expected[s]) for s in systems[-2:]):
        expected["jax"] = expected["ferrule"] = runs["jax"][1]
    return {s: t if kernel.matches(found, expected[s]) else None for s, (t, found) in runs.items()}


def ratios(times):
    best = min(t for system, t in times.items() if t and system not in OURS)
    return {system: best / times[system] for system in OURS if times.get(system)}


def show(name, times):
    numba = min(filter(None, map(times.get, NUMBA)), default=None)
    figures = [times["numpy"], numba, times.get("jax"), *map(times.get, OURS)]
    line = "".join(f"{t * 1e3:11.3f}" if t else f"{'-':>11}" for t in figures)
    print(f"{name:25}{line}", *(f"{ratios(times).get(s, np.nan):8.2f}" for s in OURS), flush=True)


def summary(system, rows):
    tried = {name: ratios(times) for name, times in rows.items() if system in times}
    found = {name: each[system] for name, each in tried.items() if system in each}
    lost = sorted((ratio, name) for name, ratio in found.items() if ratio < 1)
    # The JAX version of spmv multiplies whole rows by zeros, which no compiler may skip.
    kept = [ratio for name, ratio in found.items() if (system, name) != ("ferrule", "spmv")]
    print(
        f"{system}: {len(found)} of {len(tried)} right;",
        f"geometric mean {statistics.geometric_mean(kept or [np.nan]):.2f};",
        "behind on",
        ", ".join(f"{name} {ratio:.2f}" for ratio, name in lost) or "none",
    )
    return len(found) == len(tried)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--preset", choices=["S", "M"], default="S")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--seconds", type=float, default=0.4, help="of timed calls on each system")
    parser.add_argument("--timeout", type=float, default=90, help="for a kernel on one system")
    parser.add_argument("--system", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    every = sorted(path.stem for path in (options.suite / "bench_info").glob("*.json"))
    if not every:
        parser.error(f"{options.suite} has no bench_info, so it is no checkout of spcl/npbench")
    kernels = [Kernel(options.suite, name) for name in options.names or every]
    if options.system:
        return measure(options.system, kernels[0], options)

    columns = "".join(f"{system:>11}" for system in ("numpy", "numba", "jax", *OURS))
    print(f"{'ms':25}{columns}    ratios of the last two")
    rows = {}
    for kernel in kernels:
        rows[kernel.name] = compare(kernel, options)
        show(kernel.name, rows[kernel.name])
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    verdicts = [summary(system, rows) for system in OURS]
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
