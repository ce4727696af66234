"""The `Interpreter` class, and the tools that rewrite and search."""

import pickle

import numpy as np
import pytest
from interpreters.support import CONTEXTS, X, assert_close

import ferrule
import ferrule.numpy as fnp
from ferrule import lax
from ferrule.interpreters import FoundValue, Interpreter, Noted, find_by_value, intercept, rewrite


class CountSines(Interpreter):
    def apply(self, primitive, operands, params):
        if primitive is lax.sin_p:
            self.state["sines"] = self.state.get("sines", 0) + 1
        return super().apply(primitive, operands, params)


class Degree(Interpreter):
    """The degree of a polynomial in the arguments that are given one."""

    def note(self, array):
        return 0

    def join(self, first, second):
        return max(first, second)

    def apply(self, primitive, operands, params):
        degree = (sum if primitive is lax.mul_p else max)([0, *(x.note for x in operands)])
        return [Noted(x, degree) for x in super().apply(primitive, operands, params)]


class Dual(Interpreter):
    """Forward mode again, so that the arrays in notes can be checked against `jvp`."""

    def note(self, array):
        return fnp.zeros_like(array)

    def apply(self, primitive, operands, params):
        arrays, tangents = [x.array for x in operands], [x.note for x in operands]
        if not any(x.dtype.kind == "f" for x in arrays):
            return super().apply(primitive, operands, params)
        return [Noted(*ferrule.jvp(lambda *xs: primitive.bind(*xs, **params), arrays, tangents))]


def repeat_sine(x, n):
    return lax.fori_loop(0, n, lambda i, x: fnp.sin(x), x)


@pytest.mark.parametrize(
    "f, count",
    [
        (lambda x, n: repeat_sine(x, 5), 5),
        (lambda x, n: repeat_sine(fnp.sin(x), 0), 1),
        (repeat_sine, 4),
        (lambda x, n: lax.fori_loop(0, 3, lambda i, x: repeat_sine(x, i), x), 3),
        (lambda x, n: lax.switch(n - 3, [fnp.cos, lambda x: repeat_sine(x, 7), fnp.sin], x), 7),
        (lambda x, n: lax.cond(n > 9, fnp.sin, fnp.cos, x), 0),
        (lambda x, n: lax.while_loop(lambda x: fnp.sin(x) < 0.9, lambda x: x + 0.5, x), 3),
        (lambda x, n: ferrule.grad(ferrule.checkpoint(lambda x: fnp.exp(fnp.sin(x))))(x), 2),
    ],
)
def test_state_follows_the_running_program(f, count):
    def run(x, n):
        result, state, _ = CountSines().run(f, x, n)
        return result, state["sines"]

    assert_close(run(0.3, 4), (f(0.3, 4), count))
    assert_close(ferrule.jit(run)(0.3, 4), (f(0.3, 4), count))


@pytest.mark.parametrize(
    "f, degree",
    [
        (lambda x: x * x + x, 2),
        (ferrule.jit(lambda x: x * x * x), 3),
        (lambda x: lax.cond(x > 0, lambda: x, lambda: x * x), 2),
        (lambda x: lax.fori_loop(0, 5, lambda i, c: c * x, 1.0), 5),
        (lambda x: lax.fori_loop(0, 0, lambda i, c: 2.0, x), 1),
        (lambda x: lax.while_loop(lambda c: c < 9, lambda c: c + x * x, 0.0), 2),
        (lambda x: lax.scan(lambda c, row: (c * row, c), 1.0, x * fnp.ones(3))[1], 2),
        (lambda x: 2.0, 0),
    ],
)
def test_notes_are_joined(f, degree):
    for run in (Degree()(f), ferrule.jit(Degree()(f))):
        result = run(Noted(1.5, 1))
        assert result.note == degree
        assert_close(result.array, f(1.5))


@pytest.mark.parametrize("context", ["jit", "grad", "vmap", "scan", "cond", "while", "checkpoint"])
def test_arrays_in_notes_travel(context):
    f = CONTEXTS[context](lambda x: lax.scan(lambda c, x: (c * x, fnp.sin(c)), x[0], x)[1])
    result = Dual()(f)(Noted(X, fnp.asarray(X[::-1])))
    assert_close((result.array, result.note), ferrule.jvp(f, (X,), (X[::-1],)))


def test_a_note_that_keeps_growing_becomes_unknown():
    class UpperBound(Degree):
        def note(self, array):
            try:
                return float(array)
            except TypeError:
                return np.inf

        def apply(self, primitive, operands, params):
            assert primitive is lax.add_p
            return [Noted(primitive(*(x.array for x in operands)), sum(x.note for x in operands))]

    def bound(steps):
        return UpperBound()(lambda: lax.fori_loop(0, steps, lambda i, c: c + 2, 0.0))().note

    assert [bound(150), bound(10**6)] == [300, np.inf]


def test_notes_that_cannot_be_joined():
    class NoJoin(Degree):
        join = Interpreter.join

    with pytest.raises(TypeError, match=r"notes 1 and 2 .* define join"):
        NoJoin()(lambda x: lax.cond(x > 0, lambda: x * x, lambda: x))(Noted(1.5, 1))
    with pytest.raises(ValueError, match="still change after 200"):
        Degree()(lambda x: lax.while_loop(lambda c: c < 9, lambda c: c * x, x))(Noted(1.5, 1))


def test_python_can_branch_on_interpreted_values():
    def f(x, label="", flag=False):
        return (x if fnp.sin(x) > 0.5 else -x), label, flag

    assert rewrite(f, {lax.sin_p: fnp.cos})(0.1, "a", flag=True) == (0.1, "a", True)
    assert Interpreter()(lambda x: f"{fnp.sin(x):.2f} {x}")(1.0) == "0.84 1.0"
    assert Degree()(f)(Noted(1.0, 1))[0].note == 1


def test_numpy_functions_are_seen_outside_jit_too():
    assert_close(rewrite(lambda x: np.sin(np.sin(x)), {lax.sin_p: fnp.cos})(X), np.cos(np.cos(X)))


def test_the_body_of_a_custom_function_can_branch_on_values():
    f = ferrule.custom_jvp(lambda x: fnp.sin(x) if x > 0 else x)
    f.defjvps(lambda t, out, x: t)
    assert_close(rewrite(f, {lax.sin_p: fnp.cos})(1.0), np.cos(1.0))


@pytest.mark.parametrize("interpreter", [Interpreter(), Degree()])
def test_a_traced_window(interpreter):
    found = ferrule.jit(interpreter(lambda x, i: x[i : i + 2]))(X, 1)
    assert_close(ferrule.tree.leaves(found), [X[1:]])


def test_a_custom_rule_uses_the_rewritten_function_at_every_order():
    @ferrule.custom_jvp
    def f(x):
        return fnp.exp(x)

    f.defjvp(lambda xs, ts: (f(*xs), 2 * f(*xs) * ts[0]))

    def third(x, base):
        g = rewrite(f, {lax.exp_p: lambda x: base**x})
        return ferrule.grad(ferrule.grad(ferrule.grad(ferrule.jit(g))))(x)

    assert_close([third(2.0, 3.0), ferrule.jit(third)(2.0, 3.0)], [72.0, 72.0])


def test_checkpoint_and_symbolic_sizes_survive():
    f = rewrite(ferrule.checkpoint(lambda x: lax.map(fnp.sin, x)), {lax.sin_p: fnp.cos})
    assert [e.primitive.name for e in ferrule.make_program(f)(X).equations] == ["checkpoint"]
    compiled = ferrule.jit(f, shapes=("n",))
    assert_close([compiled(X), compiled(X[:0])], [np.cos(X), X[:0]])


def test_a_cached_jit_is_seen_into_and_left_as_it_was():
    f = ferrule.jit(fnp.sin)
    assert_close(
        [f(X), rewrite(f, {lax.sin_p: fnp.cos})(X), f(X)], [np.sin(X), np.cos(X), np.sin(X)]
    )


def test_users_primitives_and_effects_run_once():
    log = []
    log_p = ferrule.Primitive("log", multiple_results=True, effect=True)
    log_p.def_impl(lambda x: log.append(float(x)) or [x, x])
    log_p.def_abstract_eval(lambda x: [x, x])
    f = ferrule.vmap(lambda x: fnp.sin(log_p(x)[1]))
    assert_close(rewrite(f, {lax.sin_p: fnp.cos})(X), np.cos(X))
    assert_close(rewrite(f, {log_p: lambda x: [x, 2 * x]})(X), np.sin(2 * X))
    assert log == list(X)


@pytest.mark.parametrize(
    "rule, message",
    [
        (lambda x: x[:2], r"rewrite.* sin is \(float64\[2\]\).* type is \(float64\[3\]\)"),
        (lambda x: x.astype(np.float32), r"sin is \(float32\[3\]\)"),
        (lambda x: None, "gave for sin is None"),
    ],
)
def test_a_rewrite_keeps_types(rule, message):
    for nest in (lambda f: f, CONTEXTS["scan"]):
        with pytest.raises(TypeError, match=r"^test_interpreter.py:\d+: .*" + message):
            rewrite(nest(lambda x: fnp.sin(x)), {lax.sin_p: rule})(X)


def test_a_subclass_may_use_any_attribute():
    class Recorder(Interpreter):
        def __init__(self):
            self.name, self.state = "recorder", []

        def apply(self, primitive, operands, params):
            self.state.append(primitive.name)
            return super().apply(primitive, operands, params)

    recorder = Recorder()
    recorder(lambda x: repeat_sine(fnp.cos(x), 5))(X)
    assert recorder.state == ["cos", "sin", "add"]


def test_types_may_change_when_unchecked():
    class Single(Interpreter):
        check_types = False

        def apply(self, primitive, operands, params):
            return super().apply(primitive, [x.astype(np.float32) for x in operands], params)

    assert Single()(fnp.sin)(X).dtype == np.float32


class Bare(Interpreter):
    def apply(self, primitive, operands, params):
        return primitive.bind(*operands, **params)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: rewrite(fnp.sin, {fnp.sin: fnp.cos}), TypeError, "maps primitives to functions"),
        (lambda: rewrite(fnp.sin, [lax.sin_p]), TypeError, "dict of rules"),
        (lambda: rewrite(3, {}), TypeError, "rewrite takes a function"),
        (lambda: intercept(fnp.sin, None), TypeError, "needs callback"),
        (lambda: intercept(fnp.sin, lambda *_: None)(X), TypeError, "gave for sin is None"),
        (lambda: find_by_value(fnp.sin, ["nan"]), TypeError, "looks for numbers"),
        (lambda: Bare()(fnp.sin)(X), TypeError, "Return a list"),
        (lambda: Bare().state, AttributeError, "only inside Bare's apply"),
        (lambda: Dual()(fnp.sin)(Noted(X, fnp.ones(2))), TypeError, r"array of shape \(2,\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_nan_in_the_backward_pass_of_a_loop():
    def loss(x):
        return fnp.sum(lax.map(lambda v: fnp.cos(fnp.sqrt(v)), x))

    x = np.array([1.0, 0.0])
    assert_close(find_by_value(loss, [np.nan])(x), loss(x))
    with pytest.raises(FoundValue) as found:
        ferrule.jit(find_by_value(ferrule.grad(ferrule.jit(loss)), np.nan))(x)
    assert found.value.primitive is lax.mul_p
    assert sorted(map(abs, found.value.operands)) == [0, np.inf]
    assert "mul made nan" in str(found.value)
    assert "fnp.cos(fnp.sqrt(v))" in str(found.value)
    assert str(pickle.loads(pickle.dumps(found.value))) == str(found.value)


def test_other_values_and_untaken_branches():
    with pytest.raises(FoundValue, match=r"mul made 6 at index \[2\]"):
        find_by_value(lambda n: n * 3, [np.nan, np.inf, 2.5, 1e30, 6])(np.arange(4, dtype=np.int8))
    safe = find_by_value(lambda x: lax.cond(x > 0, fnp.log, fnp.abs, x), [np.nan])
    assert_close(ferrule.vmap(safe)(X), np.where(X > 0, np.log(abs(X)), abs(X)))
