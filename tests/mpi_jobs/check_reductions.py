"""Reductions give what NumPy gives on everyone's rows, whatever the MPI library would."""

import numpy as np
from mpi4py import MPI
from ranks import LAST, RANK, SIZE, check, close, eager, mixed, sample

from ferrule import jit, lax, mpi

EXTREMES = [(MPI.MAX, np.maximum), (MPI.MIN, np.minimum)]


def compare(cases):
    """Each case is the rows of all ranks, an operator, and NumPy's function for it."""

    def reductions(arrays):
        return [
            (mpi.allreduce(x, op), mpi.scan(x, op), mpi.reduce(x, op, LAST))
            for x, (_, op, _) in zip(arrays, cases, strict=True)
        ]

    for run in (eager, jit):
        results = run(reductions)([rows[RANK] for rows, _, _ in cases])
        for found, (rows, _, function) in zip(results, cases, strict=True):
            partial = function.accumulate(rows, dtype=rows.dtype)
            expected = partial[-1], partial[RANK], partial[-1] if RANK == LAST else rows[RANK]
            np.testing.assert_array_equal(
                np.array(found), np.array(expected), f"{function} {rows.dtype}", strict=True
            )


@check
def extremes_with_nan():
    values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, 1e-40, -1e-40, 1.5, -1.5, -2.5]
    rows = np.random.default_rng(0).choice(values, (SIZE, 1001))
    compare([(rows.astype(code), *pair) for code in "fd" for pair in EXTREMES])


@check
def a_convergence_loop_ends_together_at_a_nan():
    def steps(error):
        def step(state):
            return state[0] + 1, state[1] / 2

        return lax.while_loop(lambda s: mpi.allreduce(s[1], MPI.MAX) > 1e-3, step, (0, error))[0]

    for broken in range(SIZE):
        assert mixed(steps)(np.nan if broken == RANK else 1.0) == 0


@check
def integers_wrap():
    bits = np.random.default_rng(1).integers(0, 256, (SIZE, 8 * 131), np.uint8)
    pairs = [(MPI.SUM, np.add), (MPI.PROD, np.multiply), *EXTREMES]
    codes = ["i1", "u1", "i2", "u2", "u4", "u8"]
    compare([(bits.view(code), *pair) for code in codes for pair in pairs])


@check
def sums_that_travel_with_the_check_and_those_that_follow_it():
    total = jit(lambda x: mpi.allreduce(x, MPI.SUM), shapes=("n",))
    for n in range(20):
        close(total(sample(n, n)[RANK]), sample(n, n).sum(0))
    assert np.isnan(total(np.full(1, np.nan if RANK == LAST else 1.0)))
