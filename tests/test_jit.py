"""`jit` as users call it: arguments, caching, and what it says about bad input."""

import dataclasses
import functools
import gc
import inspect
import pickle
import weakref

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import jit, lax


def here():
    """How an error from the caller's next line starts."""
    return f"test_jit.py:{inspect.stack()[1].lineno + 1}: "


def counted(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        wrapper.traces += 1
        return function(*args, **kwargs)

    wrapper.traces = 0
    return wrapper


def test_a_function_is_traced_once_for_each_kind_of_call():
    function = counted(lambda x, scale=2: {"y": x * scale})
    compiled = jit(function)
    for _ in range(2):
        assert compiled(np.ones(3))["y"].tolist() == [2, 2, 2]
        assert compiled(xp.zeros(3))["y"].tolist() == [0, 0, 0]
        assert compiled(np.ones(3, "float32"), scale=0.5)["y"].dtype == np.float32
        assert compiled(np.ones(3, "float32"), scale=np.float64(0.5))["y"].dtype == np.float64
        assert ferrule.grad(lambda x: compiled(x)["y"].sum())(np.ones(3)).tolist() == [2, 2, 2]
    assert function.traces == 3


@pytest.mark.parametrize(
    "option", [{"static_argnums": 1}, {"static_argnames": "n"}, {"static_argnums": [-1]}]
)
def test_static_arguments_by_position_or_name(option):
    function = jit(lambda x, n: xp.full(int(n), x) * n, **option)
    assert function(1, 2).tolist() == function(1, n=2).tolist() == [2, 2]
    assert [function(1, n).dtype.kind for n in (1, 1.0)] == ["i", "f"]


@jit
def halve(x):
    return x / 2


def test_equal_numbers_inside_a_static_argument_compile_apart():
    @dataclasses.dataclass(frozen=True)
    class Options:
        factors: object

    scaled = jit(lambda x, options: x * min(options.factors), static_argnums=1)
    for container in (tuple, frozenset):
        for factor in (2, 2.0, 0.0, -0.0):
            found = scaled(np.int8(50), Options(container([factor])))
            assert repr(np.asarray(found)[()]) == repr(np.int8(50) * factor)


ON_A_SEED = """
s % 7; s % 2**32 - 2**40; s % k; k % s; s >> 1; s >> k; s // 7; s // k; s & 255; s & k; s & -2
s & (2**64 - 1); s ^ 5; s | k; s + 1; s + -k; s - k; s - s; s - (2**63 + 9); 2**63 - s
(s * 6364136223846793005 + 1) & 0xFFFFFFFF; (s ^ k) % 2**32; (s >> k) + np.int64(1)
"""


def test_a_python_integer_past_int64_computes_as_in_python():
    rows = [row.strip() for row in ON_A_SEED.strip().replace("\n", ";").split(";")]

    def f(s, k):
        return {row: eval(row, {"s": s, "k": k, "np": np}) for row in rows}

    found = jit(f)(2**63 + 12345, 3)
    assert {row: x.item() for row, x in found.items()} == f(2**63 + 12345, 3)


def test_functions_treat_a_python_integer_past_int64_as_operators_do():
    seed = 2**63 + 12345
    found = jit(lambda s: (xp.bitwise_and(s, 255), xp.mod(s, 2**32), *xp.divmod(s, 7)))(seed)
    assert [x.item() for x in found] == [seed & 255, seed % 2**32, *divmod(seed, 7)]
    for exponent in (1, 3, 200):
        assert jit(xp.power, static_argnums=1)(seed, exponent).item() == pow(seed, exponent, 2**64)


@pytest.mark.parametrize("f", [lambda s: s + np.int64(1), lambda s: xp.maximum(s, 1)])
def test_a_python_integer_past_int64_does_not_wrap(f):
    with pytest.raises(OverflowError, match="does not fit in int64"):
        jit(f)(2**63 + 5)


class Model:
    scale = 3

    @jit(static_argnums=0)
    def apply(self, x):
        return self.scale * x


def test_decorators_methods_and_pickles():
    assert Model().apply(2) == 6
    assert halve.__name__ == "halve"
    assert pickle.loads(pickle.dumps(halve)) is halve
    assert pickle.loads(pickle.dumps(jit(xp.negative)))(2) == -2


def as_people_pass_them():
    base = np.arange(48.0).reshape(6, 8)
    read_only = base.copy()
    read_only.setflags(write=False)
    unaligned = np.frombuffer(b"\0" + base.tobytes(), float, offset=1).reshape(6, 8)
    views = [base.T, base[::-2, 1::3], np.broadcast_to(base[0], (6, 8)), base[:0], base[2, 3]]
    return [
        *views,
        np.asfortranarray(base),
        base.astype(">f8"),
        read_only,
        unaligned,
        xp.asarray(base).T,
    ]


@pytest.mark.parametrize("x", as_people_pass_them())
def test_arrays_as_people_pass_them(x):
    function = jit(lambda x: x * 2 + 1)
    for _ in range(2):
        np.testing.assert_array_equal(function(x), np.array(x, float) * 2 + 1, strict=True)


@pytest.mark.parametrize("size", [5, 50_000])
def test_results_alias_nothing_that_can_change(size):
    constant, x = np.ones(size), np.zeros(size)
    function = jit(lambda x: (x, x.at[0].set(9), constant), donate_argnums=0)
    same, updated, kept = function(x)
    assert x[0] == 0
    x[:], constant[:] = 5, 5
    function(x)
    assert (same[1], updated[0], updated[1], kept[1]) == (0, 9, 0, 1)
    with pytest.raises(ValueError, match="WRITEABLE"):
        np.asarray(updated).setflags(write=True)


def test_closures_over_tracers_are_not_cached():
    def outer(scale):
        inner = jit(lambda x: x * scale)
        return inner(2.0) + inner(3.0)

    assert [ferrule.grad(outer)(1.0), jit(outer)(2.0), jit(outer)(3.0)] == [5, 10, 15]


def test_disable_jit_runs_python():
    absolute = jit(lambda x: x if x > 0 else -x)
    with ferrule.disable_jit():
        assert absolute(xp.asarray(-2.0)) == 2


def test_a_dropped_function_frees_its_constants():
    def make():
        table = xp.asarray(np.arange(100.0))
        function = jit(lambda i: table[i])
        assert function(7) == 7
        return weakref.ref(np.asarray(table).base)

    table = make()
    gc.collect()
    assert table() is None


@pytest.mark.parametrize("bad", [5, -6, 2**62])
def test_an_index_out_of_range_raises_at_the_users_line(bad):
    line = here()
    read = jit(lambda x, i: lax.map(lambda i: x[i], i) + x[i])
    with pytest.raises(IndexError, match=f"{line}index {bad} is out of range .* size 5.*mode="):
        read(np.arange(5.0), np.array([0, bad, 1]))
    assert read(np.arange(5.0), np.array([0, -1, 1])).tolist() == [0, 8, 2]


def test_an_index_that_is_never_reached_does_not_raise():
    def guarded(x, i, steps):
        looped = lax.fori_loop(0, steps, lambda _, total: total + x[i], 0.0)
        return lax.cond(i < 5, lambda: x[i], lambda: looped)

    assert jit(guarded)(np.ones(5), 99, 0) == 0


def test_branching_on_a_traced_value_names_the_argument():
    line = here()
    function = jit(lambda x, limit: x if limit > 0 else -x)
    with pytest.raises(TypeError, match=rf"{line}`if`.*argument 1 \(limit\).*lax.cond"):
        function(1.0, 2.0)


def test_an_escaped_tracer_is_refused():
    kept = []
    jit(lambda x: kept.append(x) or x)(np.ones(1))
    for use in (xp.sin, halve, float, ferrule.vmap(lambda y: y), jit(lambda y: y + kept[0])):
        with pytest.raises(RuntimeError, match=r"test_jit.py:\d+: .*escaped from jit.*Return"):
            use(kept[0])


BAD_CALLS = [
    (
        lambda: jit(lambda x, n: x, static_argnums=1)(1.0, [2]),
        TypeError,
        r"1 \(n\).*hashable.*tuple",
    ),
    (lambda: jit(lambda x: x)("text"), TypeError, "not an array.*static_argnums"),
    (lambda: jit(lambda x: x)(np.array(["text"])), TypeError, "not supported"),
    (lambda: jit(lambda x: x)(np.ma.array([1.0])), TypeError, "mask"),
    (lambda: jit(lambda x: x)(2**70), OverflowError, "64 bits"),
    (lambda: jit(lambda x: "text")(1.0), TypeError, "result"),
    (lambda: jit(lambda x, y: x + y)(np.ones(3), np.ones(4)), ValueError, r"\(3,\).*\(4,\)"),
    (lambda: jit(lambda x: x.__setitem__(0, 1))(np.ones(3)), TypeError, r"\.at\[i\]\.set"),
    (lambda: jit(3), TypeError, "takes a function"),
    (lambda: jit(abs, backend="tpu"), ValueError, "no back end"),
    (lambda: jit(lambda x: x, static_argnums=2), ValueError, "no argument 2"),
    (lambda: jit(lambda x: x, static_argnames="y"), ValueError, "no argument 'y'"),
    (lambda: jit(lambda x: x, static_argnums="x"), TypeError, "static_argnums"),
    (lambda: ferrule.device_put(1.0, "abacus"), ValueError, "no device"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=rf"test_jit.py:\d+: .*{message}"):
        call()


def test_trees_move_to_and_from_numpy():
    moved = ferrule.block_until_ready(ferrule.device_put({"a": np.ones(2), "b": [1.5]}))
    assert isinstance(moved["b"][0], ferrule.Array)
    assert type(ferrule.device_get(moved)["a"]) is np.ndarray


def test_disable_jit_repeats_no_effect_of_a_batched_loop():
    seen = []

    def test(count):
        ferrule.debug.callback(lambda value: seen.append(float(value)), count)
        return count < 2

    with ferrule.disable_jit():
        ferrule.vmap(lambda start: lax.while_loop(test, lambda c: c + 1, start))(np.arange(2.0))
    assert seen == [0, 1, 1, 2, 2]


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_compiling_ahead_of_a_call(backend, monkeypatch):
    if backend == "xla":
        pytest.importorskip("jax")
    traces = []

    def f(power, x, scale, *, flip):
        traces.append(power)
        return {"y": scale * (x[::-1] if flip else x) ** power}

    jitted = jit(f, static_argnums=0, static_argnames="flip", backend=backend)
    like = ferrule.ShapeDtypeStruct((3,), float)
    compiled = jitted.lower(2, like, np.float64(1), flip=True).compile()
    package = "cpu.runtime" if backend == "cpu" else backend
    monkeypatch.setattr(f"ferrule.backends.{package}.executable.Executable.__init__", None)
    x = np.arange(3.0)
    for scale in (2.0, 3.0, np.float64(4)):
        np.testing.assert_array_equal(compiled(x, scale)["y"], scale * x[::-1] ** 2)
    assert traces == [2]
    for message, call in {
        r"\(x\) of f\(\) is float64.2., but .* for float64.3.": lambda: compiled(x[:2], 1.0),
        "is float32": lambda: compiled(x.astype("float32"), 1.0),
        "Static ones": lambda: compiled(2, x, 1.0),
        "flip is static": lambda: compiled(x, 1.0, flip=False),
        "cannot be transformed": lambda: ferrule.jvp(compiled, (x, 1.0), (x, 1.0)),
    }.items():
        with pytest.raises(TypeError, match=r"test_jit.py:\d+: .*" + message):
            call()


def test_compiling_ahead_for_every_size_runs_nothing():
    seen = []

    def total(x):
        ferrule.debug.callback(seen.append, x)
        return x.sum()

    compiled = jit(total, shapes=("n, _",)).lower(np.ones((2, 3))).compile()
    assert not seen
    assert [compiled(np.ones((n, 3))) for n in (0, 5)] == [0, 15]
    with pytest.raises(TypeError, match="was compiled for"):
        compiled(np.ones((2, 4)))
