"""`find_by_value` names the operation whose NaN reaches the result, and when it ran."""

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, lax, vmap
from ferrule.interpreters import FoundValue, find_by_value

X = np.array([4.0, -1.0, 9.0, -2.0])


def found_in(f, *args):
    with pytest.raises(FoundValue) as found:
        f(*args)
    return found.value


def searched(f, **options):
    return find_by_value(f, np.nan, **options)


# log(X) has NaN at 1 and 3. Each of these keeps only the second.
KEEPING = {
    "where": lambda y: xp.where(xp.arange(4) == 1, 0, y),
    "a slice": lambda y: y[2:].sum(),
    "indices": lambda y: y[np.array([3, 0])],
    "a reversal": lambda y: y[::-1][0],
    "a row's sum": lambda y: y.reshape(2, 2).sum(1)[1],
    "a transpose": lambda y: y.reshape(2, 2).T[1, 1],
    "a product": lambda y: (y.reshape(2, 2) @ np.ones((2, 3)))[1],
    "its other factor": lambda y: (np.ones((3, 2)) @ y.reshape(2, 2).T)[0, 1],
    "a join": lambda y: xp.concatenate([y, y])[6:],
    "an update": lambda y: y.at[1].set(0),
    "an addition": lambda y: xp.zeros(6).at[1:5].add(y)[3:],
    "a scatter": lambda y: xp.zeros(2).at[np.array([0, 0, 1, 1])].add(y)[1],
    "a running sum": lambda y: xp.cumsum(y[::-1])[1],
    "a running product from the end": lambda y: lax.cumprod(y, reverse=True)[2],
    "a branch": lambda y: lax.cond(y[0] > 0, lambda: y[3], lambda: y[1]),
    "a mask": jit(lambda y: y[xp.arange(4) * y[0] > 2].sum()),
}


@pytest.mark.parametrize("name", KEEPING)
def test_what_is_thrown_away_is_not_reported(name):
    error = found_in(searched(lambda x: KEEPING[name](xp.log(x))), X)
    assert str(error).partition(": ")[2].startswith("log made nan at index [3].")
    assert error.operands[0].tolist() == X.tolist()


def test_a_nan_that_is_thrown_away_is_found_only_on_request():
    def f(x):
        return xp.where(x > 0, xp.sqrt(x), 0)

    assert searched(f)(X).tolist() == [2, 0, 3, 0]
    assert "sqrt made nan at index [1]" in str(found_in(searched(f, anywhere=True), X))


def drain(level):
    """Its logarithm is NaN from the step after `level`, but is used only from step 5."""

    def step(i, total):
        return total + xp.where(i >= 5, xp.log(level - i), 0)

    return lax.fori_loop(0, 8, step, 0.0)


def doubled(y):
    return lax.while_loop(
        lambda s: s[0] < 99, lambda s: (2 * s[0], xp.sqrt(s[1] - s[0])), (1.0, y)
    )[1]


def roots(xs):
    return lax.scan(lambda total, x: (total + xp.cos(xp.sqrt(x)), None), 0.0, xs)[0]


LEVELS = np.array([9.5, 9.5, 6.5])
ROOTS = np.array([[1.0, 2.0, 3.0], [1.0, 2.0, 0.0]])
SLOW = pytest.mark.slow
# (a search, its argument, the primitive, the steps, the example)
PLACES = [
    (searched(drain), 1.5, "log", (5,), ()),
    (searched(doubled), 26.0, "sqrt", (2,), ()),
    (jit(searched(vmap(drain))), LEVELS, "log", (7,), (2,)),
    *(
        pytest.param(*case, marks=SLOW)
        for case in [
            (searched(drain, anywhere=True), 1.5, "log", (2,), ()),
            (searched(lambda x: vmap(jit(drain))(x).sum()), LEVELS, "log", (7,), (2,)),
            (jit(searched(vmap(drain)), backend="xla"), LEVELS, "log", (7,), (2,)),
            (vmap(searched(drain)), LEVELS, "log", (7,), (2,)),
            (jit(vmap(vmap(searched(drain)))), LEVELS[[[0, 0, 0], [0, 0, 2]]], "log", (7,), (1, 2)),
            (vmap(searched(vmap(drain))), LEVELS[[[0, 2], [0, 0]]], "log", (7,), (0, 1)),
            (jit(searched(vmap(drain)), shapes=("n",)), LEVELS, "log", (7,), (2,)),
            (searched(grad(lambda x: vmap(roots)(x).sum())), ROOTS, "mul", (2,), (1,)),
            (
                searched(
                    grad(lambda x: lax.while_loop(lambda y: y < 1, lambda y: xp.cos(xp.sqrt(y)), x))
                ),
                0.0,
                "mul",
                (),
                (),
            ),
        ]
    ),
]


@pytest.mark.parametrize("search, x, primitive, steps, example", PLACES)
def test_the_step_and_the_example(search, x, primitive, steps, example):
    error = found_in(search, x)
    assert (error.primitive.name, error.steps, error.example) == (primitive, steps, example)
    assert all(f"in step {step} of the loop at test_searching.py:" in str(error) for step in steps)
    assert ("of the batch" in str(error)) == bool(example)


@SLOW
def test_python_that_branches_and_code_that_is_imperative():
    @ferrule.imperative
    def relax(u):
        u = u.copy()
        for i in range(1, 400):
            u[i] = np.sqrt(u[i] - u[i - 1])
        return u[-1]

    u = np.full(400, 9.0)
    u[123] = 0
    error = found_in(searched(lambda u: relax(u) if u[0] > 0 else 0), u)
    assert (
        error.primitive is lax.sqrt_p
        and error.steps == (122,)
        and "np.sqrt(u[i] - u[i - 1])" in str(error)
    )


def test_effects_do_not_run_again(capsys):
    def printing(x):
        ferrule.debug.print("once")
        return xp.log(x)

    assert found_in(searched(printing), X).primitive is lax.log_p
    assert capsys.readouterr().out == "once\n"
    seen = []

    def reading(x):
        return xp.log(ferrule.io_callback(lambda: seen.append(1) or X, X))

    error = found_in(searched(reading), X)
    assert "anywhere=True" in str(error) and error.primitive is None and seen == [1]


def test_a_nan_that_was_given():
    assert "it is an argument" in str(found_in(searched(lambda x: x), X * np.nan))
    for f in (lambda x: 2 * x, lambda x: x[1:]):
        assert "had it already" in str(found_in(searched(f), X * np.nan))
    assert "had it already" not in str(found_in(searched(xp.log), X))
