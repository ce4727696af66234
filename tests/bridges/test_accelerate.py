"""`accelerate`, `accelerated` and the command, beside what `jax.jit` and `python` do."""

import gc
import subprocess
import sys
import textwrap
import warnings
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import mlir

import ferrule
from ferrule.bridges import accelerate, accelerated, from_jax, to_jax
from ferrule.bridges.jaxprs import accelerating, private

pytestmark = pytest.mark.filterwarnings("error:accelerate left")

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda xs, ts: (rounded(xs[0]), ts[0]))


def model(x):
    return lax.fori_loop(0, 3, lambda _, y: jnp.sin(y) * rounded(3 * x), x).sum()


def long_loop(x):
    return lax.fori_loop(0, 500, lambda _, y: jnp.sin(y) + x, x)


def text_of(f, *arguments):
    return jax.jit(f).lower(*arguments).as_text()


def is_all_ours(text):
    return "ferrule_on_host" in text and "stablehlo.sine" not in text and "while" not in text


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.grad,
        jax.vmap,
        jax.jacfwd,
        pytest.param(jax.hessian, marks=pytest.mark.slow),
        pytest.param(lambda f: jax.grad(jax.checkpoint(f)), marks=pytest.mark.slow),
        pytest.param(lambda f: jax.vmap(jax.grad(f), 1), marks=pytest.mark.slow),
    ],
)
def test_transformations_go_inside_or_outside(transform):
    wanted = jax.jit(transform(model))(X)
    for f in (accelerate(transform(model)), transform(accelerate(model))):
        np.testing.assert_allclose(f(X), wanted, rtol=1e-4, atol=1e-5)
        assert is_all_ours(text_of(f, X))


def test_a_checkpoint_is_computed_again():
    def sines(wrap):
        gradient = jax.value_and_grad(lambda x: wrap(lambda y: jnp.sin(jnp.sin(y)))(x).sum())
        return ferrule.jit(from_jax(gradient)).lower(X).as_text().count("sin(")

    assert sines(jax.checkpoint) > sines(lambda f: f)


def test_a_ferrule_function_inside_becomes_part_of_the_program():
    inner = to_jax(lambda x: ferrule.numpy.sin(x).sum())
    gradient = accelerate(jax.grad(lambda x: inner(2 * x)))
    np.testing.assert_allclose(gradient(X), 2 * np.cos(2 * X), atol=1e-6)
    assert text_of(gradient, X).count("ferrule_on_host") == 1


def test_it_takes_the_options_of_jit():
    @accelerate(static_argnames="power", donate_argnums=0)
    def f(tree, power, *, scale=1.0):
        return {"y": sum(tree["x"] for _ in range(power)) * scale, "none": None, "weak": 2.0}

    result = f({"x": jnp.array(X)}, 3, scale=2)
    np.testing.assert_allclose(result["y"], 6 * X, rtol=1e-6)
    assert result["none"] is None and result["weak"].weak_type and f.__name__ == "f"
    assert accelerate(model).lower(X).compile()(X) == accelerate(model)(X)


@pytest.mark.parametrize(
    ("f", "argument"),
    [(lambda x: x if x > 0 else -x, 1.0), (lambda x: x @ x, X), (abs, "text"), (3, 1.0)],
)
def test_what_jax_refuses_gets_its_error(f, argument):
    with pytest.raises(TypeError) as theirs:
        jax.jit(f)(argument)
    with pytest.raises(theirs.type):
        accelerate(f)(argument)


def test_a_function_is_traced_once_and_then_freed():
    traces = []

    def f(x):
        traces.append(None)
        return x + 1

    assert [accelerate(f)(1) for _ in range(2)] == [2, 2] and len(traces) == 1
    reference = weakref.ref(f)
    del f
    gc.collect()
    assert reference() is None


def test_a_failure_to_write_the_call_leaves_it_to_xla(monkeypatch):
    monkeypatch.setattr(accelerating, "lower_as_custom_call", None)
    with accelerated() as report:
        found = jax.jit(lambda x: long_loop(x))(X)
    np.testing.assert_array_equal(found, jax.jit(long_loop)(X))
    assert "TypeError" in report.left_to_xla["<lambda>"] and not report.compiled
    with pytest.warns(UserWarning, match="TypeError"):
        assert accelerate(lambda x: x + 1)(1) == 2


def own_primitive(name, rule):
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, rule)
    return primitive.bind


TRIPLE = mlir.lower_fun(lambda x: 3 * x, multiple_results=False)


@pytest.mark.parametrize("rule", [TRIPLE, lambda context, x: TRIPLE(context, x)])
def test_a_primitive_is_expanded_from_its_lowering_whatever_its_name(rule):
    np.testing.assert_array_equal(accelerate(own_primitive("square", rule))(X), 3 * X)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: (x.astype(jnp.bfloat16) * 3).astype(x.dtype), "no dtype bfloat16"),
        (lambda x: jax.random.uniform(jax.random.key(0, impl="rbg")) + x, "key<rbg>"),
        (lambda x: x.at[np.array([1, 1])].apply(jnp.sin), "applies a function"),
        (own_primitive("ninefold", lambda c, x: TRIPLE(c, *TRIPLE(c.replace(), x))), "ninefold"),
        (own_primitive("again", lambda c, x: [*TRIPLE(c.replace(), x), x][1:]), "again"),
    ],
)
def test_the_rest_is_left_to_xla_with_one_warning(f, reason):
    fast = accelerate(f)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (X, X[:2]):
            np.testing.assert_array_equal(fast(x), jax.jit(f)(x))
    (warning,) = caught
    assert reason in str(warning.message) and warning.filename == __file__


def test_an_export_holds_no_address_of_this_process():
    with pytest.warns(UserWarning, match="exported"):
        exported = jax.export.export(accelerate(jnp.sin))(X)
    np.testing.assert_allclose(exported.call(X), np.sin(X), rtol=1e-6)


def test_effects_keep_their_order(capsys):
    def f(x):
        def step(i, y):
            io_callback(lambda i: print("io", i), None, i, ordered=True)
            lax.cond(i == 1, lambda: jax.debug.print("at {}", y, ordered=True), lambda: None)
            return jax.pure_callback(lambda y: np.asarray(y) + 1, y, y)

        return lax.fori_loop(0, 3, step, x)

    def outer(x):
        jax.debug.print("start", ordered=True)
        return accelerate(f)(x)

    assert jax.jit(outer)(np.float32(5)) == 8
    accelerate(lambda x: jax.debug.print("last {}", x))(1)
    jax.effects_barrier()
    assert capsys.readouterr().out == "start\nio 0\nio 1\nat 6.0\nio 2\nlast 1\n"


@pytest.mark.parametrize(
    ("callback", "message"), [(lambda x: 1 / 0, "ZeroDivisionError"), (lambda x: x[0], "promised")]
)
def test_an_error_in_a_callback_comes_only_if_it_is_reached(callback, message):
    f = accelerate(lambda x, on: lax.cond(on, lambda: jax.pure_callback(callback, x, x), lambda: x))
    np.testing.assert_array_equal(f(X, False), X)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        f(X, True).block_until_ready()


def test_accelerated_catches_the_jits_inside_it_and_no_others():
    f, narrow = jax.jit(long_loop), jax.jit(lambda x: long_loop(x.astype(jnp.bfloat16)))
    wanted = f(X)
    with accelerated() as report:
        np.testing.assert_allclose(f(X), wanted, rtol=1e-4)
        assert is_all_ours(f.lower(X).as_text())
        narrow(X), jnp.negative(X), accelerate(model)(X)
    assert report.compiled == ["long_loop", "model"]
    assert report.left_to_xla.keys() == {"<lambda>", "negative"}
    assert "bfloat16" in str(report) and "(too small to gain): negative" in str(report)
    assert "ferrule" not in f.lower(X).as_text()


@pytest.fixture
def without_private_names(monkeypatch):
    hooks = accelerating._intercept_modules, accelerating._intercept_nested_jits
    for hook in hooks:
        monkeypatch.setattr(accelerating, hook.__name__, hook.__wrapped__)
    monkeypatch.setattr(
        private, "_name", partial(lambda find, m, _: find(m, "gone"), private._name)
    )


@pytest.mark.usefixtures("without_private_names")
def test_without_a_private_name_the_program_still_runs():
    with accelerated() as report:
        assert jax.jit(lambda x: x + 1)(1) == 2
    assert "does not have" in str(report) and not report.compiled
    with pytest.warns(UserWarning, match="jax._src.interpreters.mlir.gone"):
        assert accelerate(lambda x: x + 1)(1) == 2


# --- The command


def run(folder, source, *words, accelerates=True):
    for name in ("script.py", "__main__.py"):
        (folder / name).write_text(textwrap.dedent(source))
    command = [sys.executable, *["-m", "ferrule", "accelerate"] * accelerates, *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


SHOW = "import sys; print(sys.argv, sys.path[0], __name__, __file__, sorted(globals()))"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (SHOW, ["script.py", "--help", "--", "-m"]),
        (f"{SHOW}; sys.exit(3)", ["."]),
        ("def f():\n    raise KeyError(1)\nf()", ["script.py"]),
        *(
            pytest.param(source, words, marks=pytest.mark.slow)
            for source, words in [
                (f"{SHOW}; 1 / 0", ["-m", "script", "a"]),
                ("raise SystemExit('stop')", ["script.py"]),
                ("raise KeyboardInterrupt", ["script.py"]),
                ("1 +", ["script.py"]),
                ("import pickle\nclass A: pass\npickle.dumps(A())", ["script.py"]),
            ]
        ),
    ],
)
def test_a_script_runs_as_under_python(tmp_path, source, words):
    ours, theirs = (run(tmp_path, source, *words, accelerates=flag) for flag in (True, False))
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert ours.stderr.partition("Compiled by Ferrule")[0] == theirs.stderr


def test_a_script_runs_with_a_jax_that_ferrule_cannot_use(tmp_path):
    (tmp_path / "jax.py").write_text("answer = 42")
    done = run(tmp_path, "import jax; print(jax.answer)", "script.py")
    assert (done.returncode, done.stdout) == (0, "42\n") and "cannot use this JAX" in done.stderr


@pytest.mark.slow
def test_a_script_may_set_up_jax_and_use_threads(tmp_path):
    source = """
        import os, threading
        os.environ["JAX_ENABLE_X64"] = "1"
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
        import jax, numpy as np

        @jax.jit
        def halves(x):
            return jax.lax.fori_loop(0, 500, lambda _, y: y / 2 + x, x)

        def spread(x):
            return halves(x)

        thread = threading.Thread(target=halves, args=(np.ones(3),))
        thread.start(), thread.join()
        mesh = jax.make_mesh((2,), ("i",))
        x = jax.device_put(np.ones(4), jax.NamedSharding(mesh, jax.P("i")))
        y = np.asarray(jax.jit(spread)(x))
        print(y, y.dtype)
    """
    done = run(tmp_path, source, "script.py")
    assert done.stdout == "[2. 2. 2. 2.] float64\n", done.stderr
    assert "Compiled by Ferrule: halves\n" in done.stderr
    assert "(it is sharded over devices): spread" in done.stderr
