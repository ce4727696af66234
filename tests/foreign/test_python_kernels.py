"""`ferrule.primitive` on Python and Numba functions, and `pure_callback`."""

import sys
import threading

import numba
import numpy as np
import pytest
from foreign.support import assert_close, eager_and_compiled, normal

import ferrule.numpy as fnp
from ferrule import ShapedArray, ShapeDtypeStruct, grad, jit, lax, primitive, pure_callback, vmap

A, B = normal(2, 3, 4), normal(3, 4, seed=1)
plain_and_numba = pytest.mark.parametrize("wrap", [lambda f: f, numba.njit], ids=["plain", "numba"])


def squared_distance(a, b):
    return np.sum((a - b) ** 2)


@plain_and_numba
def test_leading_axes_broadcast_and_cotangents_are_summed(wrap):
    p = primitive("(n),(n)->()")(wrap(squared_distance))

    @p.def_vjp
    def _(a, b):
        assert a.shape == b.shape
        return p(a, b), lambda g: (2 * g[..., None] * (a - b), 2 * g[..., None] * (b - a))

    def everything(a, b):
        by_columns = vmap(p, (1, None))(a[0].T, b[0])
        return p(a, b), by_columns, p(a[:0], b), grad(lambda b: p(a, b).sum())(b[0])

    total = ((A - B) ** 2).sum(-1)
    expected = total, ((A[0] - B[0]) ** 2).sum(-1), total[:0], 2 * (B[0] - A).sum((0, 1))
    assert_close([everything(A, B), jit(everything)(A, B)], [expected] * 2)


@plain_and_numba
def test_several_results_keywords_scalars_and_symbolic_sizes(wrap):
    @primitive("(n),()->(m),(n//2),()", dtype="float64,int32->float64,float64,int64")
    @wrap
    def parts(x, k, m, scale=1.0, flip=False):
        return np.full(m, scale * k), (x[::-1] if flip else x)[: len(x) // 2], np.argmax(x)

    def function(x):
        return parts(x, 3, m=2, scale=0.5, flip=True)

    for run in (function, jit(function, shapes=("b, n",))):
        assert_close(run(B), [np.full((3, 2), 1.5), B[:, :1:-1], B.argmax(-1)])


@eager_and_compiled
def test_dtypes(run):
    scale = primitive("(n),()->(n)")(np.multiply)
    largest = primitive("(n)->()", dtype=int)(np.argmax)
    total = primitive("(n)->()")(lambda x: float(x.sum()))
    take = primitive("(n),(m)->(m)")(lambda x, i: x[i])
    spectrum = primitive("(n)->(n//2+1)", dtype=complex)(np.fft.rfft)
    wide = primitive("(n)->(n)", dtype="float64")(np.negative)
    x = B.astype("f4")
    assert_close(run(wide)(x), -x.astype("f8"))
    found = run(lambda: (scale(x, 2), largest(B), total(x), take(B, [3, 0]), spectrum(B)))()
    assert_close(found, (2 * x, B.argmax(-1), x.sum(-1), B[:, [3, 0]], np.fft.rfft(B)), 1e-6)


@eager_and_compiled
def test_shape_rules_and_vectorized_functions(run):
    shapes = []
    whole = primitive("(n)->()", vectorized=True)(lambda x: shapes.append(x.shape) or x.sum(-1))
    repeat = primitive(out=lambda x, by: ShapedArray((by * x.size,), x.dtype))(
        lambda x, by: np.repeat(x, by)
    )
    pair = primitive(out=lambda x: (x, ()))(lambda x: (-x, x.max()))
    found = run(lambda a: (vmap(whole)(a), vmap(lambda x: repeat(x, by=2))(a), pair(a)))(A)
    assert_close(found, (A.sum(-1), np.repeat(A.reshape(2, -1), 2, 1), -A, A.max()))
    assert shapes == [A.shape]


@plain_and_numba
def test_a_kernel_may_write_to_its_operands(wrap):
    @primitive("(n)->(n)")
    @wrap
    def doubled(x):
        x *= 2
        return x

    x = fnp.asarray(B)
    for run in (lambda x: (doubled(x), x + 0), jit(lambda x: (doubled(x), x + 0))):
        assert_close(run(x), (2 * B, B))


@eager_and_compiled
def test_a_kernel_may_keep_operands_and_results_and_call_ferrule(run):
    kept, reused, inner = [], np.zeros(4), jit(primitive("(n)->(n)")(np.negative))

    @primitive("(n)->(n)")
    def step(x):
        kept.append(x)
        reused[:] = inner(grad(lambda v: -(v**2).sum())(x))
        return reused

    _, rows = run(lambda x: lax.scan(lambda c, _: (step(c), c), x, length=4))(B[0])
    assert_close([rows, np.stack(kept)], [B[0] * 2.0 ** np.arange(4)[:, None]] * 2)


class Refused(Exception):
    pass


@plain_and_numba
def test_an_exception_deep_in_a_loop_arrives_as_itself(wrap):
    @primitive("()->()")
    @wrap
    def checked(x):
        if x > 50:
            raise Refused("too large")
        return x + 1

    def inner(i, x):
        return lax.while_loop(lambda y: y < x + 3, checked, x)

    function = jit(lambda x: lax.fori_loop(0, 10, inner, x))
    with pytest.raises(Refused, match="too large"):
        function(40.0)
    assert function(0.0) == 30


@eager_and_compiled
@plain_and_numba
@pytest.mark.parametrize(
    ("signature", "function", "message"),
    [
        ("(n)->(n)", lambda x: x[1:], r"kernel <lambda> returned \(float64\[3\]\).*\[4\]"),
        ("(n)->(n)", lambda x: x > 0, r"kernel <lambda> returned \(bool\[4\]\)"),
        ("(n)->(n),()", lambda x: (x,), r"kernel <lambda> returned \(float64\[4\]\) where"),
        ("(n)->()", lambda x: None, "kernel <lambda> returned None"),
    ],
)
def test_a_wrong_result_names_the_kernel(run, wrap, signature, function, message):
    with pytest.raises(TypeError, match=message):
        run(primitive(signature)(wrap(function)))(B)


def test_numba_is_called_with_no_python_in_between():
    step = primitive("(n)->(n)")(numba.njit("float64[:](float64[:])")(lambda x: x + 1))
    function = jit(lambda x: lax.fori_loop(0, 1000, lambda i, c: step(c), x))
    assert_close(function(B), B + 1000)
    events = []
    sys.setprofile(lambda *event: events.append(event[1]))
    function(B)
    sys.setprofile(None)
    assert events.count("call") < 100
    assert_close(step(np.zeros((5000, 2))), np.ones((5000, 2)))


def test_threads_share_a_function_with_host_calls():
    step = primitive("(n)->(n)")(lambda x: x + 1)
    function, found = jit(lambda x: lax.fori_loop(0, 300, lambda i, c: step(c), x)), {}
    function(B[0])
    threads = [
        threading.Thread(target=lambda n=n: found.update({n: function(B[n])})) for n in range(3)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert_close(found, dict(enumerate(B + 300)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p(np.ones(3), np.ones(4)), r"\(3,\), \(4,\).*must end in"),
        (lambda p: p(np.ones((2, 3)), np.ones((4, 3))), r"\(2, 3\), \(4, 3\).*broadcast"),
        (lambda p: p(np.ones(3), 1.0), r"\(3,\), \(\).*needs the axes"),
        (lambda p: p(np.ones(3)), "takes 2 operands, but was given 1"),
        (lambda p: primitive("(n)->(m)")(abs)(B), "keyword m is missing"),
        (lambda p: primitive("(n)->(n-5)")(abs)(B), r"would be \(-1,\)"),
        (lambda p: primitive("(n)"), "not a signature"),
        (lambda p: primitive("n->n"), "not a list of core shapes"),
        (lambda p: primitive("(n)->(exit())"), "not a list of core shapes"),
        (lambda p: primitive(abs), "either a signature or a shape rule"),
        (lambda p: primitive("(n)->(n)", dtype="real")(abs), "not a dtype"),
        (lambda p: primitive("(n)->(n)", dtype="f8,f8->f8")(abs), "does not fit the signature"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(primitive("(n),(n)->()")(squared_distance))


@eager_and_compiled
def test_pure_callback_takes_and_gives_trees(run):
    def callback(pair, *, shift):
        assert type(shift) is np.ndarray
        return {"sum": pair[0] + pair[1] + shift, "count": 4}

    like = {"sum": B[0], "count": ShapeDtypeStruct((), np.int32)}
    found = run(vmap(lambda x: pure_callback(callback, like, (x, B[0]), shift=1.0)))(B)
    assert_close(found, {"sum": B + B[0] + 1, "count": np.full(3, 4, np.int32)})


@pytest.mark.parametrize(
    ("method", "seen"),
    [
        ("sequential", [(4,)] * 3),
        ("broadcast_all", [(3, 4)]),
        ("expand_dims", [(1, 4)]),
        ("legacy_vectorized", [(4,)]),
    ],
)
def test_pure_callback_under_vmap(method, seen):
    shapes = []

    def function(x):
        return pure_callback(
            lambda x, y: shapes.append(y.shape) or x * y, x, x, B[0], vmap_method=method
        )

    assert_close(jit(vmap(function, 1))(B.T), B * B[0])
    assert shapes == seen


@eager_and_compiled
def test_pure_callback_errors(run):
    with pytest.raises(TypeError, match=r"callback sum .*float64\[\].*float64\[3, 4\]"):
        run(lambda x: pure_callback(np.sum, x, x))(B)
    with pytest.raises(TypeError, match="callback sin of pure_callback returned"):
        run(lambda x: pure_callback(np.sin, (x, x), x))(B)
    with pytest.raises(NotImplementedError, match=r"pure_callback of sin.*custom_jvp"):
        run(grad(lambda x: pure_callback(np.sin, x, x)))(1.0)
