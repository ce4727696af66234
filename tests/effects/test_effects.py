"""Callbacks run once each time they are reached, in order, whatever transforms them."""

import itertools

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import ShapeDtypeStruct, checkpoint, debug, grad, io_callback, jit, jvp, lax, vmap


def eager(f):
    return f


both_ways = pytest.mark.parametrize("run", [eager, jit])


class Log(list):
    def note(self, value):
        self.append(np.asarray(value).tolist())

    def debug(self, x):
        debug.callback(self.note, x)

    def io(self, x):
        io_callback(self.note, None, x)

    def unused_result(self, x):
        io_callback(lambda v: self.note(v) or 0.0, xp.zeros(()), lax.stop_gradient(x))


ENCLOSURES = {
    "jit": jit,
    "checkpoint": checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "cond": lambda f: lambda x: lax.cond(x > 0, f, lambda v: f(-v), x),
    "vmap": lambda f: lambda x: vmap(f)(xp.reshape(x, 1))[0],
}


@both_ways
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(ENCLOSURES, repeat=2)))
def test_once_and_in_order(run, outer, inner):
    log = Log()

    @ENCLOSURES[outer]
    @ENCLOSURES[inner]
    def f(x):
        log.io(7.0)
        log.debug(2 * x)
        log.unused_result(3 * x)
        return x**3

    def every_order(x):
        return f(x), jvp(f, (x,), (x,))[1], grad(f)(x), grad(grad(f))(x), ferrule.hessian(f)(x)

    assert run(every_order)(1.0) == (1, 3, 3, 6, 6)
    assert log == [7.0, 2.0, 3.0] * 5


NESTINGS = {
    "two": lambda f: vmap(vmap(f)),
    "jit between": lambda f: vmap(jit(vmap(f))),
    "grad inside": lambda f: vmap(vmap(grad(f))),
    "grad between": lambda f: vmap(grad(lambda x: vmap(f)(x).sum())),
    "grad outside": lambda f: grad(lambda x: vmap(vmap(f))(x).sum()),
    "jacfwd between": lambda f: vmap(ferrule.jacfwd(vmap(f))),
    "three": lambda f: lambda x: vmap(vmap(vmap(f)))(x.reshape(2, 2, 2)),
    "other axes": lambda f: lambda x: vmap(vmap(f), 1)(x.T),
}


@both_ways
@pytest.mark.parametrize("name", NESTINGS)
def test_nested_batches_put_the_outer_example_first(run, name):
    log = Log()
    run(NESTINGS[name](lambda x: log.debug(x) or x**2))(np.arange(8.0).reshape(2, 4))
    assert log == list(range(8))


@both_ways
def test_nested_examples_that_are_off_or_share_an_operand(run):
    log = Log()

    def f(row, column):
        lax.cond((row + column) % 2 == 0, lambda: log.io(10 * row + column), lambda: None)
        log.debug(-row)

    run(vmap(lambda row: vmap(lambda column: f(row, column))(np.arange(3))))(np.arange(1, 3))
    assert log == [11, 20, 22, -1, -1, -1, -2, -2, -2]


@both_ways
def test_results_come_back_in_order(run):
    counter = itertools.count()
    shapes = {"n": ShapeDtypeStruct((), np.int32), "pair": np.zeros(2)}

    def fetch(x, *, label):
        assert isinstance(x, np.ndarray) and label == "text"
        return {"n": next(counter), "pair": [x, -x]}

    got = run(vmap(lambda x: io_callback(fetch, shapes, x, label="text")))(np.array([5.0, 6.0]))
    assert got["n"].tolist() == [0, 1] and got["n"].dtype == np.int32
    assert got["pair"].tolist() == [[5, -5], [6, -6]]


@both_ways
def test_a_while_loop_logs_every_test_and_step(run):
    log = Log()

    def f(x):
        end = lax.while_loop(lambda v: log.io(-v) or v < 3, lambda v: log.debug(v) or 2 * v, x)
        return x * lax.stop_gradient(end)

    assert run(grad(f))(1.0) == 4.0
    assert log == [-1, 1, -2, 2, -4]
    log.clear()
    doubling = grad(lambda x: lax.while_loop(lambda v: v < 3, lambda v: log.io(v) or 2 * v, x))
    assert run(doubling)(1.0) == 4.0
    assert log == [1, 2]


@both_ways
def test_a_custom_derivative_runs_its_body_or_its_rule(run):
    log = Log()
    f = ferrule.custom_vjp(lambda x: log.debug("body") or 2 * x)
    f.defvjp(lambda x: (log.debug("forward") or 2 * x, None), lambda _, g: (log.debug(g) or 2 * g,))
    assert run(f)(1.0) == run(grad(f))(1.0) == 2.0
    assert run(lambda x: jvp(f, (x,), (x,))[1])(1.0) == 2.0
    assert log == ["body", "forward", 1.0, "forward"]


@both_ways
def test_the_derivative_of_io_callback_raises_only_if_needed(run):
    def sine(x):
        return io_callback(np.sin, x, x)

    assert run(grad(lambda x: (sine(x), 2 * x)[1]))(1.0) == 2.0
    for derivative in (grad(sine), ferrule.jacfwd(sine)):
        with pytest.raises(NotImplementedError, match=r"test_effects.py:\d+: io_callback has no"):
            run(derivative)(1.0)


@both_ways
def test_print(run, capsys):
    def f(x):
        debug.print("{name} = {0:.1f}, {0.shape} {{}}", x[0], name="{x}")
        debug.print("{} and {}", x, {"n": 3}, ordered=True)

    run(f)(np.array([1.25, 2.0]))
    assert capsys.readouterr().out == "{x} = 1.2, () {}\n[1.25 2.  ] and {'n': 3}\n"


@both_ways
def test_first_arguments_by_keyword(run, capsys):
    log = []

    def f(x):
        debug.print(fmt="x = {x}", x=x)
        debug.callback(callback=lambda x: log.append(float(x)), x=x)

    run(f)(2.0)
    assert (capsys.readouterr().out, log) == ("x = 2.0\n", [2.0])


@both_ways
@pytest.mark.parametrize("promised", [None, (), []])
@pytest.mark.parametrize("returned", [None, ()])
def test_every_way_to_say_no_results(run, promised, returned):
    assert run(lambda: io_callback(lambda: returned, promised))() == promised


@both_ways
def test_an_exception_stops_the_program_there(run):
    log = Log()

    def step(i, _):
        log.io(i)
        debug.callback(lambda i: 1 // (2 - int(i)), i)

    with pytest.raises(ZeroDivisionError):
        run(lambda: lax.fori_loop(0, 5, step, None))()
    assert log == [0, 1, 2]


@both_ways
@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda x: debug.print(x), TypeError, "format string first"),
        (lambda x: debug.print("{} {}", x), ValueError, "cannot fill"),
        (lambda x: debug.print("x", x), ValueError, "no field"),
        (lambda x: debug.print("{}", x, partitioned=True), NotImplementedError, "partitioned"),
        (lambda x: debug.callback(x), TypeError, "takes a function"),
        (lambda x: io_callback(np.sin, (2,), x), TypeError, "does not describe"),
        (lambda x: io_callback(np.sin, x[0], x), TypeError, r"is float64\[2\], but must be"),
        (lambda x: io_callback(np.float32, x, x), TypeError, "astype"),
        (lambda x: io_callback(np.sin, [x, x], x), TypeError, "Make the two agree"),
        (lambda x: io_callback(np.sin, None, x), TypeError, "Make the two agree"),
        (lambda x: io_callback(lambda v: None, x, x), TypeError, "not an array"),
        (lambda x: ferrule.Primitive("p", effect="yes"), ValueError, "effect must be"),
    ],
)
def test_mistakes(run, mistake, kind, text):
    with pytest.raises(kind, match=rf"test_effects.py:\d+: .*{text}"):
        run(mistake)(np.ones(2))
