"""`to_jax`, against NumPy, the same functions in `jax.numpy`, and JAX's finite differences."""

import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor

import bridged
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bridged import ROWS, X
from jax.interpreters import mlir
from jax.test_util import check_grads

import ferrule
import ferrule.numpy as xp
from ferrule import bridges
from ferrule.backends.cpu.runtime.executable import Executable
from ferrule.bridges import jax_primitive, to_jax
from ferrule.extend.embedding import private_function


@pytest.fixture(autouse=True)
def x64():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


def assert_same(found, expected, rtol=1e-10):
    def same(a, b):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol, rtol, strict=True)

    jax.tree.map(same, found, expected)


def jax_recurrence(state, rows):
    def step(state, row):
        state = jnp.sin(state**3 + row)
        return state, state @ row

    return jax.lax.scan(step, state, rows)


# One saves values for its backward pass, and the other computes them again.
RECURRENCES = {"C kernel": bridged.c_cube, "built in": lambda: lambda x: x**3}


@pytest.fixture(scope="module", params=RECURRENCES)
def recurrence(request):
    return to_jax(bridged.recurrence(RECURRENCES[request.param]()))


@pytest.mark.slow
def test_finite_differences_to_second_order():
    f = to_jax(bridged.recurrence(bridged.c_cube()))
    assert_same(f(X, ROWS), bridged.numpy_recurrence(X, ROWS))
    check_grads(f, (X, ROWS), order=2)


def scalar(f):
    return lambda state, rows: sum((out**2).sum() for out in f(state, rows))


def scanned(f):
    return lambda x, r: jax.lax.scan(lambda x, _: f(x, r), x, length=3)


def by_its_own_jvp(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return wrapped


def transposed_derivative(f, x, r):
    out, derivative = jax.linearize(lambda x: f(x, r), x)
    return derivative(x), jax.linear_transpose(derivative, x)(out)


TRANSFORMS = {
    "value_and_grad": lambda f, x, r: jax.value_and_grad(scalar(f), (0, 1))(x, r),
    "one result's gradient": lambda f, x, r: jax.grad(lambda r: f(x, r)[1].sum())(r),
    "vmap": lambda f, x, r: jax.vmap(f, (1, None))(r.T, r),
    "vmap of grad": lambda f, x, r: jax.vmap(jax.grad(scalar(f), 1), (0, None))(r, r),
    "grad of vmap": lambda f, x, r: jax.grad(scalar(jax.vmap(f, (0, None))), (0, 1))(r, r),
    "hessian": lambda f, x, r: jax.hessian(scalar(f))(x, r),
    "grad of scan": lambda f, x, r: jax.grad(scalar(scanned(f)), (0, 1))(x, r),
    "checkpoint": lambda f, x, r: jax.grad(scalar(jax.checkpoint(f)), (0, 1))(x, r),
    "linear_transpose": transposed_derivative,
    "batched tangents, transposed": lambda f, x, r: jax.grad(
        scalar(jax.vmap(by_its_own_jvp(f), (1, None))), (0, 1)
    )(r.T, r),
}


@pytest.fixture(scope="module")
def answers():
    return {}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(recurrence, name, answers):
    transform = jax.jit(TRANSFORMS[name], static_argnums=0)
    if name not in answers:
        answers[name] = transform(jax_recurrence, X, ROWS)
    assert_same(transform(recurrence, X, ROWS), answers[name])


def test_no_python_runs_in_a_compiled_call():
    f = jax.jit(jax.grad(scalar(scanned(to_jax(bridged.recurrence(bridged.c_cube()))))))
    assert "callback" not in f.lower(X, ROWS).as_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Executable, "__call__")
        assert np.isfinite(f(X, ROWS)).all()


@pytest.mark.slow
def test_a_linear_function_serves_a_solver():
    matrix = np.eye(3) + ROWS.T @ ROWS
    product = to_jax(lambda x: matrix @ x)
    gradient = jax.grad(lambda b: jax.scipy.sparse.linalg.gmres(product, b, tol=1e-13)[0] @ X)(X)
    assert_same(gradient, np.linalg.solve(matrix.T, X))


def test_python_numbers_as_tangents_of_a_while_loop():
    f = to_jax(lambda x: ferrule.lax.while_loop(lambda v: v < 10, lambda v: v * x, x))
    assert_same((*jax.jvp(f, (2.0,), (1.0,)), jax.grad(f)(2.0)), (16.0, 32.0, 32.0))


def test_gradients_inside_shard_map():
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "rows"), jax.sharding.PartitionSpec
    f = jax.shard_map(
        to_jax(xp.matmul), mesh=mesh, in_specs=(spec("rows"), spec()), out_specs=spec("rows")
    )
    gradients = jax.jit(jax.grad(lambda a, x: f(a, x).sum(), (0, 1)))(ROWS, X)
    assert_same(gradients, (np.tile(X, (4, 1)), ROWS.sum(0)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weights: jax.Array
    power: int = dataclasses.field(metadata={"static": True})


def test_classes_that_only_jax_knows():
    f = to_jax(lambda layer, x: Layer(layer.weights**layer.power * x, 0))
    gradient = jax.grad(lambda layer: f(layer, 2.0).weights.sum())(Layer(X, 3))
    assert_same(gradient, Layer(6 * X**2, 3))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_trees_keywords_integers_and_booleans(wrap):
    values, index, flag = np.float32(X), np.int32([2, 0]), np.array([True, False])

    def call(values):
        out = wrap(to_jax(bridged.mixed))(
            {"values": values, "pair": (None, X)}, index, flag, scale=2.0
        )
        return out["picked"].sum(), out

    gradient, out = jax.grad(call, has_aux=True)(values)
    picked = np.float32([2, -2]) * values[index]
    assert_same(out, {"picked": picked, "rest": (index + 1, ~flag, X)})
    assert_same(gradient, np.float32([-2, 0, 2]))


@pytest.mark.parametrize("name", bridged.CLOSURES)
def test_closing_over_an_array_and_over_a_tracer(name):
    def total(x, c):
        return to_jax(lambda x: bridged.CLOSURES[name](x, c))(x).sum()

    constant = jnp.asarray(X)
    assert_same(jax.jit(jax.grad(lambda x: total(x, constant)))(2 * X), X)
    with pytest.raises(NotImplementedError, match=r"bridged.py:\d+: .*cannot close over"):
        jax.grad(total, 1)(X, X)


def test_jax_arrays_are_operands_and_indices_outside_a_bridge_too():
    assert_same(xp.asarray(X)[jnp.array([2, 0, 1])] * jnp.asarray(X), X[[2, 0, 1]] * X)


def test_numbers_can_be_sizes_and_arrays_cannot():
    f = to_jax(lambda x, count: x[:count])
    assert_same([f(X, 1), f(X, np.int32(2)), f(X, np.int32(3))], [X[:1], X[:2], X])
    with pytest.raises(TypeError, match="value of a Python number, but not"):
        f(X, jnp.int32(2))


def test_dtypes_and_empty_arrays_cross_unchanged():
    arrays = [np.array([0, 1, 1], name) for name in bridged.DTYPES] + [np.ones((0, 2))]
    assert_same(to_jax(lambda xs: [x[::-1] for x in xs])(arrays), [x[::-1] for x in arrays])
    assert to_jax(lambda: None)() is None


def test_complex_derivatives_follow_jax():
    check_grads(to_jax(lambda z, x: (z * z * xp.conj(z) * x, xp.abs(z))), (X * (1 - 2j), X), 1)


def test_without_x64_results_are_narrowed_and_saved_values_are_not():
    cube = bridged.c_cube()

    def f(x, rate):
        wide = 1e100 * xp.exp(x.astype(float))  # a saved value that float32 cannot hold
        return xp.sum(cube(xp.log(wide) - np.log(1e100))) * rate, xp.argmax(x)

    with jax.enable_x64(False):
        g, rows = to_jax(f), np.float32(ROWS)
        assert_same(g(X, 2.0), (np.float32(2 * np.sum(X**3)), np.int32(2)), 1e-5)
        gradient = jax.vmap(jax.grad(lambda x: g(x, 2.0)[0]))
        assert_same(jax.jit(gradient)(rows), 6 * rows**2, 1e-5)
        hessian = jax.hessian(lambda x: g(x, 2.0)[0])
        assert_same(jax.jit(hessian)(rows[0]), np.diag(12 * rows[0]), 1e-5)
    assert g(X, 2.0)[0].dtype == np.float64


@pytest.mark.parametrize("rules", [["jvp"], ["vjp"], ["jvp", "vjp"]])
def test_opaque_rules_serve_their_own_mode(rules):
    f = to_jax(bridged.c_cube(*rules))
    for rule, jacobian in (("jvp", jax.jacfwd), ("vjp", jax.jacrev)):
        if rule in rules:
            assert_same(jax.jit(jacobian(f))(X), np.diag(3 * X**2))
        else:
            with pytest.raises(NotImplementedError, match=r"def_|backward rule"):
                jax.jit(jacobian(f))(X)


def test_a_backward_rule_that_is_not_linear():
    gradient = jax.grad(lambda x: to_jax(bridged.clip_gradient)(x) @ np.array([5, -5, 0.5]))
    assert gradient(X).tolist() == [1, -1, 0.5]


def test_a_python_kernel_runs_once_for_a_gradient():
    calls = []
    f = jax.jit(jax.value_and_grad(lambda x: to_jax(bridged.python_cube(calls))(x).sum()))
    assert_same(f(X), (np.sum(X**3), 3 * X**2))
    assert calls == ["forward"]


def test_a_python_kernel_serves_many_calls_before_their_gradients():
    f = to_jax(bridged.python_cube([]))
    assert_same(jax.grad(lambda rows: jax.lax.map(f, rows).sum())(ROWS), 3 * ROWS**2)


def test_effects_happen_once_and_in_order():
    log = []
    f = to_jax(bridged.noisy(log))
    second = jax.jit(jax.grad(lambda x: (f(x), f(x))[1].sum()))
    assert_same(second(X), 6 * X)
    assert_same(jax.jvp(f, (X,), (np.ones(3),))[1], 8 * X)
    jax.effects_barrier()
    assert log == ["note", "draw"] * 3


def test_a_debugging_effect_is_left_out_of_a_second_derivative():
    log = []

    def f(x):
        ferrule.debug.callback(lambda: log.append("note"))
        return xp.sum(x**3)

    assert_same(jax.jit(jax.hessian(to_jax(f)))(X), np.diag(6 * X))
    jax.effects_barrier()
    assert log == ["note"]


def test_an_effect_is_not_taken_for_debugging_by_its_name():
    def jax_effects(effect):
        return jax.make_jaxpr(to_jax(lambda x: (effect(), x)[1]))(X).effects

    def users_effect(name):
        primitive = ferrule.Primitive(name, multiple_results=True, effect=True)
        primitive.def_abstract_eval(lambda: [])
        return primitive

    debugging = jax_effects(lambda: ferrule.debug.print("note"))
    namesake, other = (jax_effects(users_effect(name)) for name in ("debug_callback", "write"))
    assert namesake == other != debugging


def test_calls_from_several_threads_have_their_own_scratch():
    f = jax.jit(to_jax(lambda x: xp.cumsum(xp.sort(x))[::-1] * 2))
    inputs = np.random.default_rng(0).normal(size=(24, 20_000))
    with ThreadPoolExecutor(4) as threads:
        found = np.array(list(threads.map(f, inputs)))
    assert_same(found, np.cumsum(np.sort(inputs), axis=1)[:, ::-1] * 2, 1e-8)


def test_subnormal_numbers_are_kept():
    assert np.asarray(to_jax(lambda x: x * 1e-10)(np.float64(1e-300))) == 1e-300 * 1e-10


def test_the_route_for_other_devices():
    """It is JAX's host callback, which the CPU can take too."""
    log = []
    wide, noisy = bridged.recurrence(bridged.c_cube()), to_jax(bridged.noisy(log))
    f = to_jax(lambda x, rows: wide(x.astype(float), rows))
    mlir.register_lowering(
        jax_primitive.call_p, jax_primitive._lower_as_callback, "cpu", cacheable=False
    )
    try:
        with jax.enable_x64(False):
            gradient = jax.jit(jax.grad(scalar(f)))
            assert "callback" in gradient.lower(X, ROWS).as_text()
            assert_same(gradient(X, ROWS), jax.grad(scalar(jax_recurrence))(X, ROWS), 1e-5)
            assert_same(jax.jit(lambda x: (noisy(x), noisy(x))[1])(X), np.float32(3 * X**2), 1e-5)
    finally:
        mlir.register_lowering(jax_primitive.call_p, jax_primitive._lower_for_cpu, "cpu")


def failing(x):
    raise ValueError("no good")


ERRORS = {
    r"IndexError: bridged.py:\d+: index 5 is out of range": lambda: to_jax(bridged.take)(X, 5),
    r"KernelError: .*cube.*7": lambda: to_jax(bridged.c_cube())(X * 1e4),
    "ValueError: no good": lambda: to_jax(ferrule.primitive("(n)->(n)")(failing))(X),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_come_out_with_their_message(message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.jit(ERRORS[message])().block_until_ready()
    assert_same(to_jax(bridged.take)(X, 1), X[1])


BAD = {
    "dtype bfloat16": lambda: jnp.ones(3, jnp.bfloat16),
    "key of JAX's": lambda: jax.random.key(0),
    "not a tensor": object,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_are_named(message):
    with pytest.raises(TypeError, match=rf"test_jax.py:\d+: argument 1 \(index\).*{message}"):
        to_jax(bridged.take)(X, BAD[message]())


def test_an_error_under_jit_has_the_line_of_the_call():
    with pytest.raises(TypeError, match=r"test_jax.py:\d+: argument 0"):
        jax.jit(to_jax(xp.sin))(BAD["dtype bfloat16"]())


def test_a_private_function_that_is_gone():
    assert private_function("math:floor", otherwise=0)(2.5) == 2
    assert (
        private_function("math:_gone", otherwise=7)(2.5)
        == private_function("math.gone:f", otherwise=7)()
        == 7
    )


@pytest.mark.parametrize("package", ["jax", "torch", "tensorflow", "pytensor"])
def test_a_missing_framework_names_its_extra(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'pip install "ferrule\[{package}\]"'):
        bridges.pytensor_mode() if package == "pytensor" else getattr(bridges, f"to_{package}")(abs)
