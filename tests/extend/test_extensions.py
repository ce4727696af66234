"""The manual's three extensions under every transformation, against NumPy or plain code."""

import numpy as np
import pytest
from manual import ROOT, examples

import ferrule
import ferrule.numpy as xp
from ferrule import ShapedArray, extend, grad, jacfwd, jacrev, jit, lax, vmap
from ferrule.errors import ShapeError
from ferrule.extend import llvm, native

X = np.array([0.5, -1.0, 0.25])
ROWS = np.stack([X, 2 * X + 1])
RUNS = {"eager": lambda f: f, "cpu": jit, "xla": lambda f: jit(f, backend="xla")}
TRANSFORMED = {
    "value": lambda f: (f, X),
    "vmap": lambda f: (vmap(f, 1, 1), ROWS.T),
    "jacfwd": lambda f: (jacfwd(f), X),
    "jacrev": lambda f: (jacrev(f), X),
    "grad of grad": lambda f: (grad(lambda x: grad(lambda y: (f(y) ** 2).sum())(x)[0]), X),
    "grad of a scan": lambda f: (grad(lambda rows: lax.map(f, rows).sum()), ROWS),
    "batched branch": lambda f: (vmap(lambda x: lax.cond(x[0] > 1, f, xp.cos, x)), ROWS),
}
every_way = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)


@pytest.fixture(scope="module")
def manual():
    namespace = {"__name__": "example"}
    for code in examples(ROOT / "docs" / "extending.md"):
        exec(code, namespace)
    return namespace


@every_way
@pytest.mark.parametrize("transform", TRANSFORMED.values(), ids=TRANSFORMED)
@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("running_sum", xp.cumsum),
        ("eighth_power", lambda x: x**8),
        ("through_the_queue", lambda x: 2 * xp.sin(x)),
    ],
)
def test_an_extension_transforms_as_plain_code_does(manual, name, plain, transform, run):
    (f, x), (expected, _) = transform(manual[name]), transform(plain)
    np.testing.assert_allclose(run(f)(x), expected(x), atol=1e-12)
    assert not manual["queue"]


@pytest.mark.parametrize("run", RUNS)
def test_a_status_is_raised_at_the_users_line(manual, run):
    # Eagerly, the innermost line that is not Ferrule's is in the manual's lowering.
    file = "<string>" if run == "eager" else "test_extensions.py"
    with pytest.raises(ValueError, match=rf"{file}:\d+: running_sum met a NaN"):
        np.asarray(RUNS[run](lambda x: manual["running_sum"](x))(X * np.nan))


def test_a_kernel_casts_its_operands_and_takes_symbolic_sizes(manual):
    summed = jit(manual["running_sum"], shapes=["m, n"])
    for rows in (np.arange(6).reshape(2, 3), np.arange(4).reshape(1, 4)):
        np.testing.assert_array_equal(summed(rows), rows.cumsum(axis=1, dtype=float), strict=True)
    with pytest.raises(ShapeError, match="operand 0 needs the axes"):
        manual["running_sum"](1.0)


@pytest.mark.parametrize(
    "argument", [(np.int8, 128), (np.uint64, -1), (np.int64, 1.5), (np.complex64, 1), (bool, 2)]
)
def test_an_argument_that_would_arrive_as_another_number_raises(manual, argument):
    with pytest.raises(TypeError, match="cannot be passed by value"):
        native.call(manual["function"], [xp.asarray(X)], [ShapedArray((3,), float)], [argument])


@every_way
def test_the_effects_of_a_held_program_run_though_its_result_is_unused(manual, run):
    seen = []

    def step(x):
        ferrule.debug.callback(lambda x: seen.append(float(x)), x)
        return x + 1

    def f(x):
        manual["iterate"](step, x, 2)
        return x

    np.asarray(run(f)(xp.asarray(1.0)))
    assert seen == [1, 2]
    np.asarray(run(grad(f))(5.0))
    assert seen[2:] == [5, 6]
    np.asarray(run(vmap(f))(np.array([10.0, 20.0])))
    assert sorted(seen[4:]) == [10, 11, 20, 21]


def test_a_message_is_not_taken_for_a_built_in():
    assert not extend.Message("sin").builtin


@every_way
def test_what_a_message_returns_is_checked(run):
    short = extend.Message("short")
    short.def_impl(lambda like: like[:1])
    short.def_abstract_eval(lambda like: like)
    with pytest.raises(TypeError, match="def_impl rule of short returned"):
        np.asarray(run(short)(X))


@pytest.mark.parametrize(("transform", "rule"), [(vmap, "batching"), (jacrev, "transpose")])
def test_a_message_names_the_rule_that_it_lacks(transform, rule):
    echo = extend.Message("echo")
    echo.def_impl(lambda x: x)
    echo.def_abstract_eval(lambda x: x)
    echo.def_jvp(lambda primals, tangents: (echo(*primals), echo(*tangents)))
    with pytest.raises(NotImplementedError, match=f"def_{rule}"):
        transform(echo)(X)


VECTOR = ShapedArray(X.shape, X.dtype)


@pytest.mark.parametrize("call", [native.call, native.call_cuda])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"function": 4096}, "Wrap its address in NativeFunction"),
        ({"function": native.NativeFunction("f", None, ValueError)}, "f has the address None"),
        ({"operands": xp.asarray(X)}, "operands=.* Give a list of Ferrule arrays"),
        ({"results": VECTOR}, "results=.* Give a list of ShapedArray"),
        ({"scratch": [((3,), float)]}, "scratch=.* Give a list of ShapedArray"),
        ({"batch": 3}, "batch=3. Give a list of sizes"),
        ({"arguments": [3]}, "argument 0 of running_sum is 3. Give a Pointer"),
        ({"arguments": [(3, np.int64)]}, "argument 0 of running_sum .* Give a Pointer"),
        ({"aliases": {1: 0}}, "aliases names result 1"),
        ({"aliases": {0: 1}}, "aliases names operand 1"),
        ({"copied": [-1]}, "copied names operand -1"),
    ],
)
def test_a_mistake_in_a_native_call_raises_at_the_users_line(manual, call, mistake, message):
    right = {"operands": [xp.asarray(X)], "results": [VECTOR], "arguments": [(np.int64, 3)]}
    with pytest.raises((TypeError, ValueError), match=rf"test_extensions.py:\d+: .*{message}"):
        call(**{"function": manual["function"], **right, **mistake})


def test_a_kernel_says_how_to_write_its_signature_and_dtypes():
    with pytest.raises(TypeError, match="Parse it first"):
        extend.Kernel("f", "(n)->(n)")
    for dtypes in (extend.Dtypes((float,), (float,)), [extend.Dtypes("float64", "float64")]):
        with pytest.raises(TypeError, match="Give a list of Dtypes"):
            extend.Kernel("f", extend.Signature("(n)->(n)"), dtypes)


def test_machine_code_must_return_on_every_path():
    module = llvm.Module()
    f = module.function("f", "i32", [llvm.I32], internal=False)
    (x,) = f.parameters
    with f.when(f.compare("icmp eq", x, x)):
        f.ret(x)
    with pytest.raises(ValueError, match="f can reach its end without returning"):
        llvm.load(module, ["f"])
    with f.loop():  # nothing leaves it, so the end is never reached
        f.ret(x)
    with pytest.raises(TypeError, match="a list of names"):
        llvm.load(module, "f")
    assert llvm.load(module, ["f"]).address("f")
