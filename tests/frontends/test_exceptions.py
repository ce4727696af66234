"""`except` catches what values decide, or else the program refuses. Callbacks run as they are."""

import contextlib
import functools
import math

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

import ferrule
from ferrule import imperative, jit
from ferrule.errors import ConcretizationError

POINTS = np.array(
    [[1.0, 2, 3, 4, 5, 6], [-1, 2, 0, 1, 2, 3], [2, 0, 3, -4, 9, 1], [3, 1, 8, 2, -1, 0]]
)
CAUGHT = []


def caught(function):
    CAUGHT.append(function)
    return function


@caught
def keeps_what_came_before(x):
    y, stage = x.copy(), 0
    try:
        y[0], stage = 7, 1
        y[1] = math.sqrt(x[0])
        stage = 2
        y[2] = 1 / float(x[1]) + x[3] / x[1]
    except ValueError:
        y[5] = -1
    except (KeyError, ZeroDivisionError):
        y *= 2
    else:
        y[4] = 0
    finally:
        stage += 10
    return y.sum() + y[5] * stage


@caught
def skips_a_step(x):
    total = 0.0
    for i in range(6):
        try:
            total += math.log(x[i]) * x[int(x[i]) + 1]
        except ValueError:
            continue
        except IndexError:
            break
        total *= 1.5
    return total


@caught
def has_an_else_in_a_loop(x):
    count = 0
    for value in x:
        try:
            math.sqrt(value)
        except ValueError:
            count -= 10
        else:
            count += 1
    return count * x[0]


class Diverged(RuntimeError):
    pass


def advance(state, rates):
    for rate in rates:
        state[0] += rate
        if rate < 0:
            raise Diverged(f"the rate is {rate}")
        count = 0
        while math.sqrt(6 - rate) > count:
            count += 1
        state[1] += count * rate


@caught
def leaves_loops_and_calls(x):
    state = np.zeros(2)
    try:
        advance(state, x)
    except Diverged:
        return -state.sum()
    except ValueError as error:
        return state[0] * isinstance(error, ValueError)
    return state.prod()


@caught
def passes_to_an_outer_handler(x):
    try:
        try:
            assert x[0] > 0
            y = [x[1], 2.0, 3.0][int(x[0])]
        except AssertionError:
            raise KeyError from None
        y += 1
    except LookupError:
        y = x[5]
    return y


@pytest.mark.parametrize("function", CAUGHT, ids=lambda f: f.__name__)
def test_handlers_run_where_pythons_do(function):
    compiled = jit(imperative(function))
    np.testing.assert_allclose([compiled(x) for x in POINTS], list(map(function, POINTS)), 1e-13)


def solvers(x):
    matrix = np.diag(x[:2])
    try:
        y = np.linalg.solve(matrix, x[2:4]).sum() + scipy.linalg.cho_factor(matrix)[0][0, 0]
    except np.linalg.LinAlgError:
        y = x[4]
    try:
        return scipy.optimize.brentq(lambda t, c: t**3 - c, 0, 1.5, args=(x[5] + 0.5,)) + y
    except ValueError:
        return y


@pytest.mark.slow
@pytest.mark.parametrize("function", [*CAUGHT, solvers], ids=lambda f: f.__name__)
def test_handlers_under_transformations(function):
    converted, expected = imperative(function), list(map(function, POINTS))
    np.testing.assert_allclose(jit(ferrule.vmap(converted))(POINTS), expected, 1e-10)
    np.testing.assert_allclose(list(map(converted, ferrule.numpy.asarray(POINTS))), expected, 1e-10)
    gradient, step = jit(ferrule.grad(converted)), 1e-6 * np.arange(1, 7)
    for x in POINTS + 0.25:
        difference = (function(x + step) - function(x - step)) / 2
        assert np.isclose(gradient(x) @ step, difference, rtol=1e-4, atol=1e-12)


def suppresses(x):
    with contextlib.suppress(IndexError):
        np.arange(3)[int(x[0]) + 2]
    return 0


def has_a_finally_on_the_way(x):
    try:
        try:
            math.sqrt(-x[0])
        finally:
            x = x + 1
    except ValueError:
        pass
    return x[0]


def gives_another_shape(x):
    try:
        return x * math.sqrt(-x[0])
    except ValueError:
        return x[:2]


def fails_inside_a_library(x):
    try:
        return x[x < 0].max()
    except ValueError:
        return 0.0


def fails_inside_a_callback(x):
    try:
        return np.vectorize(lambda v: math.sqrt(-v))(x[:1])
    except ValueError:
        return x[:1]


@pytest.mark.parametrize(
    "function",
    [
        *(suppresses, has_a_finally_on_the_way, gives_another_shape),
        *(fails_inside_a_library, fails_inside_a_callback),
    ],
)
def test_what_cannot_reach_its_handler_is_refused(function):
    compiled, x = jit(imperative(function)), POINTS[1]
    assert np.allclose(compiled(x), function(x))
    with pytest.raises(ConcretizationError, match=r"test_exceptions.py:\d+: .*cannot pass this"):
        compiled(abs(x))


def test_what_no_handler_names_is_raised_as_it_is():
    def root(x):
        try:
            math.sqrt(x)
        except KeyError:
            return 0.0
        return x

    with pytest.raises(ValueError, match="outside the domain"):
        jit(imperative(root))(-1.0)


def test_callbacks_have_their_effects(tmp_path):
    log, path = [], tmp_path / "log.txt"

    def write(label, value):
        with path.open("a") as file:
            file.write(f"{label} {value}\n")
        return value + 1

    def report(x):
        table, like = np.arange(3.0), ferrule.ShapeDtypeStruct((), float)
        for k in range(2):
            ferrule.debug.callback(lambda v: log.append(float(v + table[k])), max(x[k], 0))  # noqa: B023
            table[:] = 10
        return ferrule.io_callback(functools.partial(write, "last"), like, x[5])

    compiled = jit(imperative(report))
    assert (compiled(POINTS[0]), compiled(POINTS[1])) == (7, 4)
    assert (log, path.read_text()) == ([1, 12, 0, 12], "last 6.0\nlast 3.0\n")
