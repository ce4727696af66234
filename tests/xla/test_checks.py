"""XLA raises what the CPU back end raises, when a result is read."""

import numpy as np
import pytest
import scipy.sparse
from xla.running import on_xla

import ferrule
import ferrule.numpy as xp
from ferrule import lax, random
from ferrule.errors import require
from ferrule.scipy.integrate import odeint
from ferrule.scipy.sparse.linalg import cg, spsolve

X, KEY = np.arange(3.0), random.key(0)
CSR = scipy.sparse.csr_array(np.ones((2, 2)))


def walk(x, i):
    return lax.fori_loop(0, 3, lambda k, total: total + x[i + k], 0.0)


def until_negative(x, i):
    return lax.while_loop(lambda k: x[k] >= 0, lambda k: k + 1, i)


def never_arrives(x, i):
    return lax.while_loop(lambda c: c[1] != -7, lambda c: (c[0] + 1, x[c[0]]), (i, 0.0))[1]


def branch(x, i):
    return lax.cond(i > 0, lambda: x[i], lambda: x[0])


def two_checks(x, i):
    first = x[i]
    return first + x[i + 1]


def window(x, i):
    numbers = lax.GatherDimensionNumbers((0,), (), (0,))
    return lax.gather(x, i, numbers, (2,))


# A function, arguments that pass, and arguments that fail.
CASES = {
    "read": (lambda x, i: x[i], (X, -3), (X, -4)),
    "farthest index": (lambda x, i: x[i], (X, 2), (X, -(2**63))),
    "gather": (lambda x, i: x[i].sum(), (X, np.array([1, -1, 2])), (X, np.array([-9, 7, 4]))),
    "scatter": (lambda x, i: x.at[i].add(1.0), (X, np.array([0, 2])), (X, np.array([0, 3]))),
    "write": (lambda x, i: x.at[i].set(1.0), (X, 1), (X, 3)),
    "slice": (lambda x, i: x[i : i + 2], (X, 1), (X, 2)),
    "lax.gather": (window, (X, np.array([1])), (X, np.array([2]))),
    "first of two": (two_checks, (X, 0), (X, 3)),
    "scan": (walk, (X, 0), (X, 2)),
    "test of a loop": (until_negative, (np.array([1, -1.0]), 0), (np.ones(2), 0)),
    "first test of a loop": (until_negative, (-np.ones(2), 0), (-np.ones(2), 5)),
    "loop that would not end": (never_arrives, (np.array([1, -7.0]), 0), (np.ones(2), 0)),
    "branch": (branch, (X, -9), (X, 9)),
    "vmap of a branch": (
        ferrule.vmap(branch, (None, 0)),
        (X, np.array([-9, 1])),
        (X, np.array([-9, 5])),
    ),
    "vmap of a loop": (
        ferrule.vmap(until_negative, (None, 0)),
        (np.array([1, -1.0, 1, 1, -1]), np.array([0, 2])),
        (np.array([1, -1.0, 1, 1, 1]), np.array([0, 2])),
    ),
    "gradient": (ferrule.grad(walk), (X, 0), (X, 1)),
    "forward derivative": (ferrule.jacfwd(lambda x, i: x[i] ** 2), (X, 0), (X, 3)),
    "python integer": (lambda x, n: x + n, (np.ones(1, np.int8), 3), (np.ones(1, np.int8), 300)),
    "choice": (lambda p: random.choice(KEY, 3, p=p), (X,), (np.array([np.nan, -1, 1]),)),
    "require": (ferrule.grad(lambda x: require(x, x > 0, "no.", ArithmeticError)), (1.0,), (-1.0,)),
    "constant in a branch": (
        lambda x: lax.cond(x > 0, lambda: x, lambda: require(1.0, False, "no.")),
        (1.0,),
        (-1.0,),
    ),
    "cg": (lambda d: cg(xp.diag(d), np.ones(3), maxiter=4)[0], (X + 1,), (X,)),
    "spsolve": (
        lambda data: spsolve(data, CSR.indices, CSR.indptr, np.ones(2)),
        (np.array([2.0, 1, 1, 2]),),
        (np.ones(4),),
    ),
    "odeint": (lambda t: odeint(lambda y, t: y * y, 1.0, t), (X / 4,), (X,)),
}


@pytest.mark.parametrize("name", CASES)
def test_xla_raises_what_the_cpu_raises(name):
    f, good, bad = CASES[name]
    on_cpu, compiled = ferrule.jit(f), on_xla(f)
    with pytest.raises((IndexError, ArithmeticError, ValueError, RuntimeError)) as expected:
        on_cpu(*bad)
    with pytest.raises(expected.type) as found:
        np.asarray(compiled(*bad))
    assert str(found.value) == str(expected.value) and "test_checks.py" in str(found.value)
    np.testing.assert_allclose(compiled(*good), on_cpu(*good))


read = on_xla(lambda x, i: x[i])
READS = {
    "float": float,
    "waiting": ferrule.block_until_ready,
    "dlpack": np.from_dlpack,
    "an eager operation": lambda y: y + 1,
    "the cpu back end": ferrule.jit(lambda y: y + 1),
    "device_put": lambda y: float(ferrule.device_put(y, ferrule.devices("xla")[0])),
    "a call with no checks": lambda y: float(on_xla(lambda y: y + 1)(y)),
    "a call that ignores it": lambda y: float(on_xla(lambda y: 1.0)(y)),
    "a call with checks": lambda y: float(on_xla(lambda y, i: (y + X)[i])(y, 9)),
    "a derivative": lambda y: float(ferrule.grad(on_xla(xp.sin))(y)),
    "a loop that would not end": lambda y: float(
        on_xla(lambda y: lax.while_loop(lambda z: z != -1, lambda z: z, y))(y)
    ),
    "beside a later failure": lambda y: float(on_xla(xp.add)(read(X, 8), y)),
    "beside a success": lambda y: float(on_xla(xp.add)(read(X, 0), y)),
}


@pytest.mark.parametrize("name", READS)
def test_a_failure_is_raised_by_whatever_reads_the_result(name):
    failed = read(X, 7)
    for _ in range(2):
        with pytest.raises(IndexError, match="index 7 is out of range"):
            READS[name](failed)
    assert read(X, 2) == 2


def test_a_large_failed_result_that_is_closed_over():
    failed = read(np.ones((2, 5000)), 7)
    with pytest.raises(IndexError, match="index 7"):
        np.asarray(on_xla(lambda x: x + failed)(1.0))


def test_a_long_chain_of_calls_keeps_its_first_failure_and_reads_nothing():
    step = on_xla(lambda y, i: y + xp.asarray(X)[i])
    halve = on_xla(lambda y: lax.while_loop(lambda z: z > 4, lambda z: z / 2, y))
    results = [step(0.0, 1)]
    for i in [2] * 50 + [5] + [6] * 50:
        results.append(halve(step(results[-1], i)))
    assert all(y.status.buffer is not None for y in results) and len(results[-1].status.tables) <= 2
    assert results[2] == 2.5 and results[50] >= 2
    with pytest.raises(IndexError, match="index 5"):
        float(results[-1])


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_no_effect_runs_after_a_failure(backend):
    seen = []

    def note(y):
        ferrule.io_callback(lambda y: seen.append(float(y)), None, y)

    def f(x):
        lax.fori_loop(0, 5, lambda i, _: note(x[i]), None)
        note(-1.0)

    with pytest.raises(IndexError, match="index 3"):
        ferrule.jit(f, backend=backend)(X)
    with pytest.raises(IndexError, match="index 7"):
        ferrule.jit(note, backend=backend)(read(X, 7))
    assert seen == [0, 1, 2]


def test_a_callback_does_not_see_what_a_failure_left():
    def f(x, i):
        return ferrule.pure_callback(lambda y: 1 // 0, ferrule.ShapeDtypeStruct((), float), x[i])

    with pytest.raises(IndexError, match="index 7"):
        float(on_xla(f)(X, 7))


def loop(index, lower=0, upper=3):
    return lambda x: lax.fori_loop(lower, upper, lambda i, total: total + x[index(i)], 0.0)


IN_RANGE = {
    "no index": xp.sin,
    "counter": loop(lambda i: i),
    "shifted": loop(lambda i: i - 1, 1, 4),
    "backwards": loop(lambda i: 2 - i),
    "periodic": loop(lambda i: (5 * i - 7) % 3),
    "clipped": loop(lambda i: xp.clip(i - 1, 0, 2), 0, 9),
    "sorted": lambda x: x[xp.argsort(-x)],
}
OUT_OF_RANGE = {
    "counter": loop(lambda i: i, 0, 4),
    "backwards": loop(lambda i: 3 - i),
    "strided": loop(lambda i: 2 * i),
    "periodic": loop(lambda i: i % 4, 0, 9),
    "wrapping around": loop(lambda i: xp.minimum(xp.multiply(i, np.int64(2**62)), 2)),
}


@pytest.mark.parametrize("name", IN_RANGE)
def test_a_program_that_cannot_fail_has_no_status(name):
    found = on_xla(IN_RANGE[name])(X)
    assert found.status is None
    np.testing.assert_allclose(found, ferrule.jit(IN_RANGE[name])(X))


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_a_counter_that_leaves_its_axis_is_still_checked(name):
    with pytest.raises(IndexError, match="out of range"):
        float(on_xla(OUT_OF_RANGE[name])(X))
