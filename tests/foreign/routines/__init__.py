"""Routines in the styles of real codes, each with its options and its operands at any size."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ferrule import foreign

FOLDER = Path(__file__).parent
DEFINE = {".c": foreign.c, ".cpp": foreign.cpp, ".f": foreign.fortran, ".f90": foreign.fortran}


class Routine(NamedTuple):
    """`operands(u, n)` makes them from `u(*shape)`, which is uniform from 0.5 to 1.5."""

    file: str
    signature: str
    operands: Callable
    options: dict = {}  # noqa: RUF012
    params: dict = {}  # noqa: RUF012

    def define(self, name, **options):
        path = FOLDER / self.file
        return DEFINE[path.suffix](path, name, self.signature, **self.options, **options)

    def sample(self, n, seed=0):
        random = np.random.default_rng(seed)
        return self.operands(lambda *shape: random.uniform(0.5, 1.5, shape), n)


def _sparse(u, n):
    starts = np.arange(n + 1, dtype=np.int32) * 5 // 2
    columns = np.arange(starts[-1], dtype=np.int32) * 7 % n
    return starts, columns, u(starts[-1]), u(n)


def _lattice(u, n):
    return (1.3 * np.stack(np.unravel_index(np.arange(n), (n, 4, 4)), axis=-1) + 0.2 * u(n, 3),)


SQUARE = np.array([[0, 0], [3, 0], [3, 3], [0, 3]])
C, CPP, FIXED, FREE = "physics.c", "templates.cpp", "legacy.f", "modern.f90"
ROUTINES = {
    "peng_robinson": Routine(
        C,
        "(),(),(3)->(),()",
        lambda u, n: (u() / 4, u(), u(3)),
        {"order": "in0, in1, in2, out0, out1, status"},
    ),
    "vapour_pressure": Routine(C, "()->()", lambda u, n: (u(),)),
    "mass_action": Routine(C, "(),(5)->(5)", lambda u, n: (u(), u(5))),
    "limited_flux": Routine(
        C, "(n)->(n)", lambda u, n: (u(n),), {"params": {"kind": "int32"}}, {"kind": 2}
    ),
    "hll": Routine(C, "(3),(3)->(3)", lambda u, n: (u(3), u(3))),
    "quad_stiffness": Routine(C, "(4,2)->(4,4)", lambda u, n: (SQUARE + u(4, 2),)),
    "thomas": Routine(C, "(n),(n),(n),(n)->(n)", lambda u, n: (u(n), 3 + u(n), u(n), u(n))),
    "bessel_j0": Routine(C, "()->()", lambda u, n: (3 * u(),)),
    "kepler": Routine(C, "(),()->()", lambda u, n: (u(), u() / 3)),
    "lennard_jones": Routine(C, "(n,3)->()", _lattice),
    "diffuse": Routine(C, "(n)->(n)", lambda u, n: (u(n),)),
    "interpolate": Routine(C, "(n),(n),()->()", lambda u, n: (np.cumsum(u(n)), u(n), 2 * u())),
    "sparse_product": Routine(
        C,
        "(n+1),(k),(k),(n)->(n)",
        _sparse,
        {"order": "in0, in1, in2, in3, out0, n", "dtype": "i4,i4,f8,f8->f8"},
    ),
    "cholesky": Routine(C, "(n,n)->(n,n)", lambda u, n: (u(n, n) + n * np.eye(n),)),
    "heat_stencil": Routine(C, "(m,n)->(m,n)", lambda u, n: (u(n, n + 1),)),
    "neo_hookean": Routine(CPP, "(3,3),()->()", lambda u, n: (u(3, 3) + 2 * np.eye(3), u())),
    "softmax": Routine(CPP, "(n)->(n)", lambda u, n: (u(n),)),
    "reflectance": Routine(CPP, "(),(),()->()", lambda u, n: (u(), u(), u())),
    "searho": Routine(FIXED, "(),()->()", lambda u, n: (35 * u(), 10 * u())),
    "gaminc": Routine(
        FIXED, "(),()->()", lambda u, n: (u(), u()), {"order": "in0, in1, out0, status"}
    ),
    "gauss": Routine(
        FIXED,
        "(n,n),(n)->(n)",
        lambda u, n: (u(n, n) + 3 * np.eye(n)[::-1], u(n)),
        {"order": "n, in0, n, in1", "aliases": {0: 1}},
    ),
    "richards": Routine(FREE, "(n)->(n)", lambda u, n: (3 * u(n),), {"order": "in0, out0"}),
    "rates": Routine(FREE, "(),(n)->(n)", lambda u, n: (u(), u(n)), {"order": "n, in0, in1, out0"}),
    "von_mises": Routine(FREE, "(3,3)->(3,3)", lambda u, n: (u(3, 3),)),
    "smoothed": Routine(FREE, "(m,n)->(n)", lambda u, n: (u(3, n),), {"order": "in0"}),
}
