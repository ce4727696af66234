"""The table of operations gives the same results through XLA as on the CPU back end.

XLA takes a while to compile each case and each module, so rows share modules, and a row runs in
float64 and in one dtype of each other kind. FERRULE_TEST_DTYPES=all runs every dtype.
"""

import gc
import importlib
import os
import pkgutil
import re
import zlib

import numpy as np
import pytest
from primitives.table import DTYPES, ROWS, extremes
from primitives.test_table import assert_matches, on_each
from xla.running import on_xla, portably

import ferrule
from ferrule import lax
from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.backends.xla.lowerings import LOWERINGS
from ferrule.core.primitive import Builtin

# These are SciPy's or LAPACK's on every device, and docs/xla.md says so.
ON_THE_HOST = "jv yv iv kv hyp1f1 hyp2f1 beta_quantile gamma_quantile lapack"
ON_THE_HOST += " sparse_factorise sparse_solve"
# These stand for users' code or errors, are inlined, or are made by the CPU compiler alone.
NOT_OPERATIONS = "native_call native_effect cuda_call cuda_effect refusal call packed"
NOT_OPERATIONS += " recurrence small_factorisation windows"


def test_no_built_in_primitive_lacks_a_lowering():
    for package in ("primitives", "control", "numpy", "lax", "scipy", "random"):
        path = importlib.import_module(f"ferrule.{package}").__path__
        for module in pkgutil.walk_packages(path, f"ferrule.{package}."):
            importlib.import_module(module.name)
    built_in = [each for each in gc.get_objects() if issubclass(type(each), Builtin)]
    lacking = {p.name for p in built_in if p.name not in LOWERINGS and None not in p.lowerings}
    # The derivatives of a function on the host are primitives too, each made on first use.
    lacking = {re.sub(r"_derivative_\d+|_by_order", "", name) for name in lacking}
    assert lacking - set(NOT_OPERATIONS.split()) == set(ON_THE_HOST.split())
    assert LOWERINGS.keys() <= {primitive.name for primitive in built_in}


def dtypes_of(row):
    if os.environ.get("FERRULE_TEST_DTYPES") == "all":
        return row.dtypes
    turn = zlib.crc32(row.name.encode())
    if not row.extremes:  # these treat all dtypes alike
        return [
            "float64" if "f" in row.kinds else row.dtypes[-1],
            row.dtypes[turn % len(row.dtypes)],
        ]
    chosen = [DTYPES[kind][turn % len(DTYPES[kind])] for kind in row.kinds]
    return sorted({*chosen, "float64"} & set(row.dtypes))


def with_extremes(row, operands):
    """XLA's CPU device takes subnormal numbers for zero, so those are left out."""
    dtype = operands[-1].dtype
    if not row.extremes or dtype.kind == "c":
        return operands
    edges = np.reshape(extremes(dtype.name, len(operands)), (len(operands), -1))
    if dtype.char in "fd":
        edges = edges[:, ~((edges != 0) & (abs(edges) < np.finfo(dtype).tiny)).any(0)]
    return [np.append(x, edge) for x, edge in zip(operands, edges, strict=True)]


def cases_of(row):
    rng = np.random.default_rng(0)
    return [
        with_extremes(row, row.draw(rng, dtype)) if row.operands else [] for dtype in dtypes_of(row)
    ]


def in_groups(rows, size=12):
    groups = [rows[start : start + size] for start in range(0, len(rows), size)]
    return {"argvalues": groups, "ids": [f"{x[0].name} to {x[-1].name}" for x in groups]}


def on_every_case(rows):
    return lambda cases: [on_each(row.function)(x) for row, x in zip(rows, cases, strict=True)]


@pytest.mark.parametrize("rows", **in_groups(ROWS))
def test_rows(rows, optimised):
    function, cases = on_every_case(rows), list(map(cases_of, rows))
    results = on_xla(function)(cases), ferrule.jit(function)(cases)
    for row, *its_own in zip(rows, cases, *results, strict=True):
        try:
            check_row(row, *its_own)
        except AssertionError as error:
            error.add_note(f"in the row {row.name}")
            raise


def check_row(row, cases, *results):
    for case, found, wanted in zip(cases, *results, strict=True):
        found, wanted = np.asarray(found), np.asarray(wanted)
        assert_matches(found, wanted, relative=row.extremes and case[-1].dtype.kind != "c")
        # NumPy's own choice between two zeros depends on the processor and the dtype.
        chooses = row.primitive in (prims.maximum, prims.minimum, prims.nextafter)
        if row.extremes and wanted.dtype.kind == "f" and not chooses:
            zero = wanted == 0
            np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(wanted[zero]))


ODD = np.array([2.0, np.nan, -0.0, np.inf, 0.0, -np.inf, -np.nan, 2.0])
LONG = np.where(np.arange(30_000) == 12_345, np.nan, np.arange(30_000.0)).reshape(100, 300)
CUTS = np.array([complex(x, y) for x in (-2, -0.5, 0.0, 0.5, 2) for y in (0.0, -0.0, 1e-9, -3)])
NAMES = {"odd": ODD, "long": LONG, "cuts": CUTS, "empty": np.zeros((0, 3)), "i": np.arange(999) % 7}
EDGES = """
xp.argsort(odd); xp.argmax(odd); xp.argmin(odd[2:]); odd.max(); lax.cummax(odd[::-1]); long.max()
xp.maximum(long, 0).sum(); xp.minimum(long, 0).sum(1); xp.maximum(long @ long.T, 0)
long.min(0); long.astype("f4").max(1); xp.argsort(lax.complex(odd, odd[::-1]))
xp.sqrt(cuts); xp.log(cuts); xp.arcsin(cuts); xp.arccos(cuts); xp.arccosh(cuts); xp.arctanh(cuts)
xp.arcsinh(cuts * 1j + 1e-30); empty.sum(0); empty.T @ empty; xp.cumsum(empty, 0); xp.sort(empty, 0)
empty.max(0, initial=-1); empty.at[i[:2]].get(mode="fill"); xp.concatenate([empty, long[:1, :3]])
odd.at[i].set(long.ravel()[:999]); odd.at[i[:2] + 2**32].set(5, mode="drop"); xp.gcd(i - 3, 6)
xp.log2(2.0**i) == i; xp.log10(10.0**i) == i; xp.hypot(5.0 * i, 12.0 * i) == 13 * i
(long / 7).astype("f4").astype("f8"); (i[:9] > 2) @ (i[:9] < 4); xp.ones(3000, "f2").sum()
(long[50:] @ xp.ones((300, 33))).sum()
"""


@pytest.mark.parametrize("run", [on_xla, portably])
def test_edges(run, optimised):
    rows = [row.strip() for row in EDGES.replace("\n", ";").split(";") if row.strip()]
    if run is portably:
        rows = [row for row in rows if ".set(" in row]  # nothing else is written differently

    def function(arrays):
        return {row: eval(row, {"xp": xp, "lax": lax} | arrays) for row in rows}

    found, wanted = run(function)(NAMES), function(ferrule.device_put(NAMES))
    for row in rows:
        np.testing.assert_allclose(found[row], wanted[row], 1e-13, 0, err_msg=row, strict=True)
