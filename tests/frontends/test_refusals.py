"""What `imperative` cannot convert raises at the user's line, and effects run each time."""

import contextlib
import copy
import inspect
import linecache
import math
import random
import zlib

import numpy as np
import pytest
import scipy.linalg

import ferrule
from ferrule import imperative, jit
from ferrule.errors import ConcretizationError

X = np.array([1.0, -2.0, 3.0, 0.5, -1.0, 4.0])
GLOBAL, LOG, RNG, count = np.ones(6), [], np.random.default_rng(0), 0
REFUSED = []


def refused(message, error=ConcretizationError):
    """The error must name the line that ends with `# here`."""
    return lambda function: REFUSED.append((function, message, error))


@refused("comes from outside.*Copy it")
def writes_to_an_argument(x):
    x[1:][0] = 1  # here


@refused("comes from outside")
def writes_to_a_global(x):
    np.asarray(GLOBAL).reshape(2, 3)[0] += x[0]  # here


@refused("may come from outside")
def may_write_to_an_argument(x):
    y = x if x[0] > 0 else -x
    y *= 2  # here


@refused("comes from outside")
def appends_to_a_global(x):
    for value in x:
        LOG.append(value)  # here


@refused("assigns count")
def counts_its_calls(x):
    global count
    count += 1  # here


@refused("around a callback")
def writes_from_a_callback(x):
    y = x.copy()

    def step(carry, value):
        y[0] = value  # here
        return carry, None

    ferrule.lax.scan(step, 0, x)


@refused(r"y is float64\[6\] and float64\[5\] in turn")
def changes_a_shape(x):
    y = x
    while y.sum() > 0:
        y = y[1:]  # here


@refused("on the two sides of the branch")
def chooses_a_shape(x):
    return x[:2] if x[0] > 0 else x[:3]  # here


@refused("is None on some paths")
def uses_none(x):
    y = x if x[0] < 0 else None
    return y + 1  # here


@refused("takes its dtype from the first element")
def vectorises_mixed_types(x):
    return np.vectorize(lambda v: 0 if v > 0 else v)(x)  # here


@refused("y is set on some paths only")
def sets_a_name_on_one_side(x):
    if x[0] < 0:
        y = x[1]
    return y  # here


@refused("whether the two share memory")
def writes_through_a_chosen_view(x):
    y = x.copy()
    half = y[:3] if x[0] > 0 else y[3:]
    half[0] = 0
    return y + 1  # here


@refused("whether the two share memory")
def lists_an_array_that_it_goes_on_changing(x):
    y, history = x.copy(), []
    while y[0] < 9:
        y += 1
        history.append(y)
    return np.array(history)  # here


@refused("zlib.crc32 may have an effect")
def calls_c(x):
    return zlib.crc32(x)  # here


@refused("np.random's rand changes an object from outside")
def draws_global_numbers(x):
    return x + np.random.rand()  # here


@refused("Draw the numbers beforehand")
def draws_from_an_outside_generator(x):
    return x + RNG.normal()  # here


@refused("has no seed")
def draws_without_a_seed(x):
    return x + np.random.default_rng().normal()  # here


@refused("has drawn in a compiled loop")
def copies_a_traced_generator(x):
    rng = np.random.default_rng(0)
    first = rng.normal() if x[0] > 0 else 0.0
    return first, copy.deepcopy(rng).normal()  # here


@refused("may have an effect")
def draws_with_the_standard_library(x):
    return x * random.random()  # here


@refused(r"open\(\) cannot be compiled")
def writes_a_file(x):
    for value in x:
        with open("log.txt", "a") as file:  # here
            file.write(str(value))


@refused("advancing an iterator")
def advances_an_iterator_in_a_branch(x):
    numbers = iter([1, 2])
    return next(numbers) if x[0] > 0 else 0  # here


@refused("key of a dict")
def catches_everything(x):
    try:
        with contextlib.suppress(Exception):
            return {1: 2}[int(x[0])]  # here
    except Exception:
        return 0


@refused("shows a traced value")
def compares_text(x):
    return f"{x[0]:.0f}" == "1"  # here


@refused("too long to unroll")
def needs_the_index_of_a_long_loop(x):
    for i in range(100_000):
        x = x * getattr(np, ["sin", "cos"][i % 2])(x)  # here


@refused("outside the domain of math.sqrt", ValueError)
def leaves_a_domain(x):
    return math.sqrt(x[1])  # here


@refused("divided by zero", ZeroDivisionError)
def divides_by_zero(x):
    return 1 / float(x[0] - 1)  # here


@refused("not invertible", np.linalg.LinAlgError)
def inverts_a_singular_matrix(x):
    return np.linalg.inv(np.outer(x, x))  # here


@refused("not positive definite", np.linalg.LinAlgError)
def factorises_with_scipy(x):
    return scipy.linalg.cholesky(np.diag(x))  # here


@refused("an object of type list that the function has made")
def gives_a_callback_its_own_list(x):
    seen = []
    ferrule.debug.callback(seen.append, x)  # here


@refused("refers to a traced value")
def gives_a_callback_a_traced_variable(x):
    ferrule.debug.callback(lambda: print(x))  # here


@refused("callback assigns calls")
def counts_in_a_callback(x):
    calls = 0

    def note():
        nonlocal calls
        calls += 1

    ferrule.debug.callback(note)  # here


@refused("cannot be written in place", TypeError)
def adds_floats_to_integers(x):
    counts = np.zeros(6, int)
    counts += x  # here


@refused("out of range", IndexError)
def indexes_past_the_end(x):
    total = 0
    for i in range(6):
        total += x[i + 1]  # here
    return total


@pytest.mark.parametrize(
    ("function", "message", "error"), REFUSED, ids=[r[0].__name__ for r in REFUSED]
)
def test_refusals(function, message, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines, first = inspect.getsourcelines(function)
    line = first + next(n for n, text in enumerate(lines) if text.rstrip().endswith("# here"))
    with pytest.raises(error, match=rf"(?s)^test_refusals.py:{line}: .*{message}"):
        jit(imperative(function))(X)
    assert (GLOBAL == 1).all() and not LOG and not count


def test_raise_and_assert_wait_for_their_values():
    @imperative
    def checked(x):
        assert x[0] > 0, "the first is not positive"
        for i, value in enumerate(x):
            if value > 5:
                raise OverflowError(f"x[{i}] is {value:.1f}")
        return x[0]

    for function in (jit(checked), jit(ferrule.grad(checked))):
        function(X)
        with pytest.raises(OverflowError, match=r"x\[2\] is 6.0\nRaised at test_refusals.py"):
            function(2 * X)
        with pytest.raises(AssertionError, match="the first is not positive"):
            function(-X)


def test_print_runs_each_time(capsys):
    def report(x):
        print("start")
        for i in range(6):
            if x[i] < 0:
                print(f"x[{i}] =", x[i], "%5.1f" % x[0], [float(x[2])], sep="|")  # noqa: UP031

    report(X)
    expected, compiled = capsys.readouterr().out, jit(imperative(report))
    compiled(X), compiled(X)
    assert capsys.readouterr().out == 2 * expected


def defined(text, file, shown):
    """The function `f` of `text`, where the source that can be found for it is `shown`."""
    namespace = {"__name__": "__main__"}
    linecache.cache[file] = len(shown), None, shown.splitlines(True), file
    exec(compile(text, file, "exec"), namespace)
    return namespace["f"]


def test_source_is_found_as_in_a_notebook_and_must_be_current():
    text = "g, f = (lambda x: x + 1), lambda x: (lambda y: y * 3)(x) if x > 0 else g(x)\n"
    function = jit(imperative(defined(text, "<cell 1>", text)))
    assert (function(2.0), function(-2.0)) == (6, -1)
    with pytest.raises(ConcretizationError, match="If the file was edited"):
        imperative(defined(text, "<cell 2>", text.replace(">", "<")))(2.0)
    with pytest.raises(ConcretizationError, match="has no source"):
        imperative(defined(text, "<cell 3>", ""))(2.0)


def test_jit_sees_changes_to_what_the_function_reads():
    class Model:
        def __init__(self):
            self.gains, self.table = {"first": 1.0}, np.ones(20_000)

        def __call__(self, x):
            total = 0
            for i in range(6):
                total += x[i] * self.table[i] * self.gains["first"]
            return total + self.table.sum()

    model = Model()
    compiled = jit(imperative(lambda x: model(x)))
    assert compiled(X) == model(X)
    model.gains["first"] = 2.0
    assert compiled(X) == model(X)
    model.table[1] = 5
    assert compiled(X) == model(X)
