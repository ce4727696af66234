"""What scientists export gives `jit`'s numbers, and its errors as messages."""

import numpy as np
import pytest
import scipy.sparse
from export.calling import call, outcome, run

import ferrule
import ferrule.numpy as xp
from ferrule import export, grad, lax, random, vmap
from ferrule.errors import require
from ferrule.scipy.integrate import solve_ivp
from ferrule.scipy.sparse.linalg import cg

RNG = np.random.default_rng(0)
VECTOR, MATRIX, IMAGE = RNG.normal(size=60), RNG.normal(size=(4, 4)), RNG.normal(size=(1, 4, 9, 9))
SPARSE = scipy.sparse.diags_array([-1, 2.5, -1], offsets=[-1, 0, 1], shape=(60, 60)).tocsr()


@ferrule.imperative
def relax(u):
    u = u.copy()
    assert u[0] < 100, "too hot"
    if u[1] > 100:
        raise ValueError(f"{u[1]:.2f} K is 100% too much")
    while abs(u[1:-1] - 0.5 * (u[2:] + u[:-2])).max() > 1e-3:
        for i in range(1, len(u) - 1):
            u[i] = 0.5 * (u[i - 1] + u[i + 1])
    return u


def growth(rate):
    return solve_ivp(lambda t, y: rate * y * y, (0, 1), [1.0], t_eval=[1.0]).y.sum()


def draws(seed):
    first, second = random.split(random.key(seed))
    return random.normal(first, (5,)), random.permutation(second, 9)


def convolved(kernel):
    return xp.tanh(lax.conv_general_dilated(IMAGE, kernel, (1, 1), "SAME")).sum()


def of_every_kind(mask, empty, half, z, byte):
    return ~mask, 2 * empty, empty.sum(), half * half, z * z, byte + 1, 3.0, mask


def with_jax(x):
    jnp = pytest.importorskip("jax.numpy")
    from ferrule.bridges import from_jax

    return grad(from_jax(lambda x: jnp.cumsum(jnp.sin(x))[::2].sum()))(x)


KINDS = VECTOR > 0, np.zeros((0, 3)), VECTOR.astype(np.float16), np.complex64(1 + 2j), np.uint8(255)
QUICK = {
    "kinds": (of_every_kind, *KINDS),
    "huge_angles": (lambda x: (xp.sin(x), xp.tan(x), xp.cos(x.astype("f4"))), 1e22 * VECTOR),
    "no_inputs": (lambda: xp.arange(3.0),),
    "no_results": (lambda x: None, VECTOR),
    "sparse": (grad(lambda x: xp.tanh(SPARSE @ x).sum()), VECTOR),
}
SLOW = {
    "imperative": (grad(lambda u: (relax(u) ** 2).sum()), VECTOR[:8]),
    "from_jax": (with_jax, VECTOR.astype(np.float32)),
    "krylov": (grad(lambda b: cg(SPARSE, b)[0].sum()), VECTOR),
    "ode": (grad(growth), 0.5),
    "random": (draws, 3),
    "sort": (lambda x: (xp.sort(x), xp.argsort(x), lax.top_k(x, 3)), RNG.normal(size=500)),
    "factors": (lambda a: (xp.linalg.eigvalsh(a + a.T), xp.linalg.svdvals(a)), MATRIX),
    "convolution": (grad(convolved), RNG.normal(size=(8, 4, 3, 3)) / 9),
    "fft": (xp.fft.fft2, RNG.normal(size=(12, 67)) + 1j),
}


def exported(folder, function, *arguments):
    return export.library(folder, "model", {"f": ferrule.jit(function).lower(*arguments)})


@pytest.mark.parametrize("key", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_results_are_those_of_jit(tmp_path, key):
    function, *arguments = (QUICK | SLOW)[key]
    function = ferrule.jit(function)
    found = outcome(exported(tmp_path, function, *arguments), "f", function, *arguments)
    for x, expected in zip(found, ferrule.tree.leaves(function(*arguments)), strict=True):
        tolerance = 1e3 * np.finfo(x.dtype).eps if x.dtype.char in "fdFD" else 0
        np.testing.assert_allclose(x, expected, rtol=tolerance, atol=tolerance)


def by_table(x, code):
    words = ["the 'first'", "the second", 'the "third" %s %n']
    return require(x, code < 0, words.__getitem__, detail=code)


def by_number(x, code):
    return require(x, code < 0, lambda n: f"cells {n} and {n + 1} of 7 clash.", detail=code)


def slowly(*row):
    return pytest.param(*row, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (by_table, [(1.0, 0), (1.0, 2)]),
        (vmap(by_number), [(np.ones(3), np.array([-1, 5000, -1]))]),
        (lambda n: n + xp.int8(1), [(300,), (-(2**40),)]),
        slowly(lambda x: xp.bincount(x, length=4), [(np.array([1, -2]),)]),
        slowly(growth, [(3.0,)]),
        slowly(lambda a: cg(a, np.ones(4), maxiter=2)[0], [(MATRIX @ MATRIX.T,)]),
    ],
)
def test_a_message_is_pythons(tmp_path, function, calls):
    function = ferrule.jit(function)
    path = exported(tmp_path, function, *calls[0])
    for arguments in calls:
        with pytest.raises((ValueError, RuntimeError, OverflowError)) as raised:
            function(*arguments)
        assert outcome(path, "f", function, *arguments) == f"model_f: {raised.value}"


def test_assert_and_raise_give_statuses(tmp_path):
    path, line = exported(tmp_path, relax, np.ones(4)), relax.__wrapped__.__code__.co_firstlineno
    message = outcome(path, "f", relax, np.array([200.0, 0, 0, 0]))
    assert message == f"model_f: test_programs.py:{line + 3}: AssertionError: too hot"
    message = outcome(path, "f", relax, np.array([0.0, 200, 0, 0]))
    assert message.endswith(": ValueError: ... K is 100% too much")
    (found,) = outcome(path, "f", relax, np.array([0.0, 7, 7, 3]))
    np.testing.assert_allclose(found, range(4), atol=1e-2)


@pytest.mark.slow
def test_functions_share_their_constants_and_kernels(tmp_path):
    table = RNG.normal(size=(60, 2000))
    functions = {
        "row": ferrule.jit(lambda n: xp.argsort(xp.asarray(table)[n])).lower(0),
        "sums": ferrule.jit(lambda x: xp.argsort((x[:, None] * table).sum(0))).lower(VECTOR),
    }
    path, found = export.library(tmp_path, "model", functions), np.empty(2000, int)
    assert not call(path, "row", np.array(3), found)
    np.testing.assert_array_equal(found, np.argsort(table[3]))
    assert not call(path, "sums", VECTOR, found)
    np.testing.assert_array_equal(found, np.argsort(VECTOR @ table))
    assert path.stat().st_size < 1.5 * table.nbytes
    assert run(tmp_path, "nm", path).count("_argsort\n") == 1
