"""What the checks share: this rank's place in the job, samples and a comparison."""

import numpy as np
from mpi4py import MPI

from ferrule import jit

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST, LEFT, RIGHT = SIZE - 1, (RANK - 1) % SIZE, (RANK + 1) % SIZE
BEFORE, AFTER = (RANK - 1 if RANK else MPI.PROC_NULL), (RIGHT or MPI.PROC_NULL)
CHECKS, SLOW_CHECKS = {}, {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def slow_check(function):
    SLOW_CHECKS[function.__name__] = function
    return function


def eager(f):
    return f


def mixed(f):
    """Compiled on some ranks only."""
    return jit(f) if RANK % 2 else f


def close(got, expected, what=""):
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape, (what, got.shape, expected.shape)
    np.testing.assert_allclose(got, expected, 1e-10, 1e-10, equal_nan=False, err_msg=str(what))


def sample(seed, *shape):
    """The same on every rank, with a row for each."""
    return np.random.default_rng(seed).normal(size=(SIZE, *shape))
