"""A traced Python integer has the value that Python gives it, or raises."""

import itertools

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import jit, lax, vmap

EDGES = [0, 1, -1, 2, -7, 63, 64, 3 * 10**9, -(2**31), 2**62, 2**63 - 1, -(2**63)]
FORMULAS = [
    *(f"a {operator} b" for operator in "+ - * // % ** << >> & | ^".split()),  # noqa: SIM905
    *("-a", "abs(a)", "~a", "a**3", "a + 1", "2 - a", "10**-b", "(a > 0) + (b > 0)"),
    *("(a * b + 1) % 2**32", "(a * a * a) & 255", "a * b // 2", "divmod(a, b)[1]"),
    "round(a.real) * b",
]


def in_python(f, a, b):
    """The value, if it is an integer of 64 bits."""
    try:
        value = f(a, b)
    except (ZeroDivisionError, ValueError):
        return None
    return value if isinstance(value, int) and -(2**63) <= value < 2**63 else None


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_an_operator_gives_pythons_value_or_raises(formula, backend):
    f = eval(f"lambda a, b: {formula}")
    compiled = jit(f, backend=backend)
    for a, b in itertools.product(EDGES, EDGES):
        grows = "** b" in formula or "<<" in formula or "**-b" in formula
        if grows and abs(b) > 64:
            continue
        expected = in_python(f, a, b)
        try:
            assert compiled(a, b).item() == f(a, b), (a, b)
        except (OverflowError, ZeroDivisionError, ValueError) as error:
            on_the_way = formula == "a * b // 2" and in_python(int.__mul__, a, b) is None
            assert expected is None or on_the_way, (a, b, error)


@pytest.mark.parametrize("formula", ["s + s", "-s", "~s", "s | -1", "s ^ -k", "s * k", "k - s"])
def test_past_int64(formula):
    with pytest.raises(OverflowError):
        jit(eval(f"lambda s, k: {formula}"))(2**63 + 9, 3)


@pytest.mark.parametrize("run", [lambda f: f, jit, ferrule.disable_jit()])
def test_in_loops(run):
    with pytest.raises(ValueError, match=r"integers.py:\d+: .* Make the base a float"):
        run(lambda: lax.fori_loop(0, 10, lambda i, s: s + 2**-i, 0.0))()
    assert run(lambda: lax.fori_loop(0, 10, lambda i, s: s + 2.0**-i, 0.0))() == 2 - 2**-9

    def factorial(n):
        return run(lambda: lax.fori_loop(1, n + 1, lambda i, p: p * i, 1))()

    assert factorial(20) == 2432902008176640000
    with pytest.raises(OverflowError, match=r"integers.py:\d+: .* does not fit in 64 bits"):
        factorial(21)
    with pytest.raises(OverflowError):
        run(lambda: lax.fori_loop(0, 3, lambda i, k: k + 1, 2**63 - 2))()


def test_a_branch_that_is_not_taken_raises_nothing():
    def f(chosen, n):
        return lax.cond(chosen, lambda: 7 // n + n**70, lambda: 5)

    assert jit(vmap(f, (0, None)))(np.zeros(2, bool), 0).tolist() == [5, 5]


def test_a_symbolic_size():
    f = jit(lambda x: x.shape[0] ** 4 + 2 ** x.shape[0], shapes=("n",))
    assert f(np.ones(3)) == 89
    for n in (70, 10**5):
        with pytest.raises((OverflowError, MemoryError)):
            f(np.ones(n))


def test_an_array_of_integers_wraps_as_in_numpy_but_takes_no_negative_power():
    assert jit(lambda n: n * n)(np.int64(2**32)) == 0
    with pytest.raises(ValueError, match="negative power"):
        jit(xp.power)(np.array([2, 2]), np.array([1, -1]))


def test_counters_and_indices_are_not_checked():
    def f(x, steps):
        def step(state, _):
            k, total = state
            return (k + 1, total + x[2 * k + 1]), None

        total = lax.scan(step, (0, 0.0), length=5)[0][1]
        total = lax.fori_loop(1, 4, lambda i, s: s + x[3 * i - 1] + x[i + 1], total)
        return lax.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, s[1] * 2), (0, total))

    assert "check" not in jit(f).lower(np.ones(10), 3).as_text()
    assert "check" in jit(lambda n: n * n).lower(3).as_text()


@pytest.mark.parametrize(
    "f",
    [
        lambda n: xp.asarray(n, "int8"),
        lambda n: xp.full(2, n, "int8")[0],
        lambda n: lax.fori_loop(0, 1, lambda i, c: c + np.int8(0), n),
        lambda n: lax.fori_loop(0, 1, lambda i, c: n, np.int8(0)),
        lambda n: lax.cond(n > 0, lambda: n, lambda: np.int8(0)),
    ],
)
def test_a_python_integer_must_fit_the_dtype_that_it_is_given(f):
    assert jit(f)(100) == 100
    with pytest.raises(OverflowError, match="300 does not fit in int8"):
        jit(f)(300)
