"""An interpreted function takes what the function takes, and linear solves are entered."""

import copy
import math
import pickle

import numpy as np
import pytest
from interpreters.support import CONTEXTS, X, assert_close
from interpreters.test_interpreter import CountSines, Degree, Dual

import ferrule
import ferrule.numpy as fnp
from ferrule import lax, nn
from ferrule.interpreters import (
    FoundValue,
    Noted,
    find_by_value,
    harvest,
    intercept,
    reap,
    rewrite,
    sow,
    to_dot,
    to_latex,
)

TOOLS = {
    "rewrite": lambda f: rewrite(f, {lax.tan_p: fnp.cos}),
    "intercept": lambda f: intercept(f, lambda p, operands, params: p(*operands, **params)),
    "find_by_value": lambda f: find_by_value(f, [np.nan]),
    "state": CountSines(),
    "notes": lambda f: lambda *args: Degree()(f)(*args).array,
    "harvest": lambda f: lambda *args: harvest(f, tag="t")({}, *args)[0],
    "parametrized": lambda f: lambda *args: nn.parametrized(f).apply({}, *args),
    "nested": lambda f: CountSines()(CountSines()(f)),
}
static = ferrule.jit(lambda x, n: x * n if n * 2 > 1 else x, static_argnums=1)

NEEDS_A_NUMBER = [
    (static, 3),
    (static, 0.75),
    (static, np.int64(3)),
    (static, np.float64(0.75)),
    (static, np.float32(0.75)),
    (lambda x, n: static(x, n + 1), 3),
    (lambda x, n: sum(x**k for k in range(n + 1)), 3),
    (lambda x, n: x * {3: 2.0, 0.5: 3.0}[n], 0.5),
    (lambda x, n: x * isinstance(n, float) + math.sqrt(n), 0.5),
    (lambda x, n: x * pickle.loads(pickle.dumps(copy.deepcopy(n))), np.float32(0.5)),
    (lambda x, dt: lax.scan(lambda c, _: (c + dt, c), x, length=int(1 / dt))[1], 0.25),
    (lambda x, a: lax.map(lambda y: y * a if -a < 0 else y, x), 0.5),
    (lambda x, a: x.astype(np.float32) * (2 * a), 0.5),
    (lambda x, a: x * abs(a**2) * a.real, 1 + 2j),
    (lambda x, a: x + fnp.arange(0, 3 * a, a) + fnp.linspace(0, a, 3), 0.5),
    (lambda x, n: x * (n % 7), 10**30),
]


@pytest.mark.parametrize("tool", TOOLS)
def test_numbers_stay_numbers(tool):
    for f, number in NEEDS_A_NUMBER:
        g, expected = TOOLS[tool](f), f(fnp.asarray(X), number)
        assert_close(g(X, number), expected)
        assert_close(ferrule.jit(g, static_argnums=1)(X, number), expected)


@pytest.mark.parametrize("x", [3.0, np.float64(3), np.float32(3)])
def test_arithmetic_on_a_float_is_seen(x):
    g = rewrite(lambda x: static(np.sin(x), 1 + x * x), {lax.mul_p: lax.add, lax.sin_p: lax.neg})
    assert g(x) == -3 + 7
    assert ferrule.jit(g, static_argnums=0)(x) == -3 + 7
    with pytest.raises(FoundValue, match="log made nan"):
        find_by_value(lambda x: np.log(1 - x), [np.nan])(x)


def test_descriptions_take_options_too():
    assert "f_{i} &= 3 x_{i}" in to_latex(static, X, 3)
    assert "f_{i} &= 0.75 x_{i}" in to_latex(static, X, 0.75)
    picture = to_dot(lambda x, a, n, name: getattr(fnp, name)(static(x, n)) * a, X, 2.0, 3, "sin")
    assert 'label="a\\n' in picture and 'label="sin\\n' in picture and 'label="n\\n' not in picture


def solving(function):
    def solve(x):
        def divided(_, b):
            return b / (2 + function(x))

        return lax.custom_linear_solve(lambda v: (2 + function(x)) * v, x, divided, divided)

    return solve


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_linear_solve_is_entered(context):
    nest, rules = CONTEXTS[context], {lax.sinh_p: fnp.sin}
    assert_close(nest(rewrite(solving(fnp.sinh), rules))(X), nest(solving(fnp.sin))(X))
    searched = find_by_value(solving(fnp.sin), [np.nan])
    assert_close(nest(searched)(X), nest(solving(fnp.sin))(X))


def test_what_an_interpreter_adds_leaves_a_solve():
    f = solving(fnp.sin)
    assert CountSines().run(f, X).state["sines"] == 1
    result = Dual()(f)(Noted(X, fnp.asarray(X)))
    assert_close((result.array, result.note), ferrule.jvp(f, (X,), (X,)))
    for tool in ("state", "find_by_value"):
        assert_close(ferrule.jacrev(TOOLS[tool](f))(X), ferrule.jacrev(f)(X))
    with pytest.raises(FoundValue, match="log made nan"):
        find_by_value(solving(fnp.log), [np.nan])(X)


def test_a_strict_name_sown_twice_for_one_example():
    def f(x):
        for bound in (1.0, 0.0):
            lax.cond(x > bound, lambda: sow(x, tag="t", name="a"), lambda: x)

    reaped = reap(ferrule.vmap(f), tag="t")
    for run in (reaped, ferrule.jit(reaped)):
        assert_close(run(X[:2]), {"a": np.array([0.3, 0.0])})
        with pytest.raises(ValueError, match=r"'a' .* twice in strict mode"):
            run(X)


@pytest.mark.parametrize(
    "g, message",
    [
        (rewrite(lambda x: x**3, {lax.integer_pow_p: lambda x: x}), r"must take \(x0, \*, y\)"),
        (intercept(fnp.sin, lambda p, xs: xs), r"must take \(primitive, operands, params\)"),
    ],
)
def test_a_function_with_the_wrong_parameters(g, message):
    with pytest.raises(TypeError, match=r"^test_arguments_and_solves.py:\d+: .*" + message):
        g(X)
