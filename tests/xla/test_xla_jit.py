"""`jit(f, backend="xla")`: its arrays, its text, its errors, and how it composes."""

import inspect
import pickle
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from xla.running import on_xla, portably

import ferrule
from ferrule import lax
from ferrule import numpy as xp
from ferrule.backends.xla import arrays, runtime
from ferrule.backends.xla.arrays import DeviceArray
from ferrule.backends.xla.builder import operation
from ferrule.backends.xla.emit import NeedsHostError, stablehlo_text
from ferrule.backends.xla.lowerings import LOWERINGS
from ferrule.interpreters import reap, rewrite, sow
from ferrule.scipy import special

X = np.array([0.5, 1.0, 1 / 3])
doubled = on_xla(lambda x: 2 * x)


def this_line():
    return f"test_xla_jit.py:{inspect.currentframe().f_back.f_lineno}"


def run_python(script):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


# --- Arrays


def test_results_stay_on_the_device():
    once = doubled(X)
    twice = doubled(once).block_until_ready()
    assert isinstance(twice, DeviceArray) and once._fetched is None and twice._fetched is None
    assert_array_equal(twice, 4 * X, strict=True)


def test_a_result_is_an_array_like_any_other():
    y = doubled(X)
    assert repr(y) == repr(xp.asarray(2 * X)) and f"{y[1]:.1f}" == "2.0" and y.device == "cpu"
    assert not np.asarray(y).flags.writeable
    same = [
        *(
            pickle.loads(pickle.dumps(y)),
            np.from_dlpack(y),
            xp.from_dlpack(y),
            y + 0,
            y.at[0].mul(1),
        ),
        *(ferrule.jit(lambda x: x)(y), ferrule.jit(lambda: y)(), on_xla(lambda: y)()),
        *(ferrule.device_get(y), ferrule.device_put(y, "cpu"), arrays.from_dlpack(y)),
    ]
    for each in same:
        assert_array_equal(each, 2 * X, strict=True)


def test_device_put():
    (device,) = ferrule.devices("xla")
    placed = ferrule.device_put({"x": X}, device)["x"]
    assert device.platform == "cpu" and isinstance(placed, DeviceArray)
    assert_array_equal(doubled(placed), 2 * X)
    with pytest.raises(ValueError, match="no device 'xla:7'"):
        ferrule.device_put(X, "xla:7")


def test_arguments_as_people_pass_them():
    matrix = np.arange(6.0).reshape(2, 3)
    given = matrix.T, matrix[:, ::2], matrix.astype(">f8"), matrix[:0], np.float32(2), 3, True
    given += np.broadcast_to(2.0, (2, 3)), matrix[::-1], np.frombuffer(bytes(range(25)), "i8", 3, 1)
    given += (np.frombuffer(bytes([2, 0, 255]), bool),)
    for x in (*given, xp.asarray(matrix).T, xp.broadcast_to(1.5, (2, 3))):
        assert_array_equal(doubled(x), ferrule.jit(lambda x: 2 * x)(x), strict=True)
    scaled = on_xla(lambda pair, power, by: pair["x"] ** power * by, static_argnums=1)
    assert scaled({"x": X.astype("f4")}, 2, by=0.5).dtype == np.float32
    assert on_xla(lambda: None)() is None
    with pytest.raises(TypeError, match="argument"):
        doubled("text")


def test_changing_an_argument_changes_no_result():
    memory = np.ones(100_008)
    x = memory[-memory.ctypes.data % 64 // 8 :][:100_000]  # aligned, so XLA could share it
    y = on_xla(lambda x: lax.fori_loop(0, 50, lambda i, y: xp.sin(y) * 0 + x, x))(x)
    x[:] = 0
    assert np.asarray(y).all()


def test_an_array_is_sent_once_and_then_forgotten():
    x, device = xp.asarray(X), runtime.default_device()
    assert arrays.buffer_of(x, device) is arrays.buffer_of(x, device)
    key = id(x)
    del x
    assert key not in arrays._sent


def test_large_constants_are_passed_but_are_in_the_text():
    table = np.arange(10_000.0)
    total = on_xla(lambda x: lax.fori_loop(0, 3, lambda i, t: t + (x * table).sum(), 0.0))
    assert total(2.0) == 6 * table.sum() == portably(total)(2.0)
    assert table.tobytes().hex() in total.lower(2.0).as_text()


@pytest.mark.parametrize("x64", [False, True])
def test_jaxs_settings_are_left_alone(x64):
    with jax.enable_x64(x64):
        before = dict(jax.config.values)
        assert_array_equal(on_xla(lambda x: x + 2**40)(np.arange(2)), [2**40, 2**40 + 1])
        assert dict(jax.config.values) == before


# --- Composition


def smooth(x):
    def step(total, each):
        return lax.cond(each > 0.4, xp.sin, xp.cos, total) * each, total

    return lax.scan(step, x[0], x, reverse=True)[1] @ x


def counted(x):
    return lax.while_loop(lambda y: y.sum() < 20, lambda y: y * 1.5 + xp.sin(y), x).sum()


COMPOSITIONS = {
    "grad outside": lambda jit: ferrule.grad(jit(smooth)),
    "hessian inside": lambda jit: jit(ferrule.hessian(smooth)),
    "jvp and vmap outside": lambda jit: ferrule.jacfwd(jit(smooth)),
    "vmap inside": lambda jit: jit(lambda x: ferrule.vmap(counted)(xp.outer(x, x))),
    "reverse through while": lambda jit: jit(ferrule.grad(counted)),
    "inside the cpu": lambda jit: ferrule.jit(ferrule.grad(lambda x: jit(smooth)(x * x))),
    "complex inside the cpu": lambda jit: ferrule.jit(lambda x: jit(xp.exp)(1j * x) * 2j),
    "symbolic inside the cpu": lambda jit: ferrule.jit(jit(lambda x: x[1:] / x.size), shapes="n"),
    "around the cpu": lambda jit: jit(ferrule.grad(ferrule.jit(smooth))),
    "in a loop": lambda jit: lambda x: lax.fori_loop(0, 3, lambda i, y: jit(xp.sin)(y), x),
    "checkpoint": lambda jit: jit(ferrule.grad(ferrule.checkpoint(smooth))),
    "rewritten": lambda jit: rewrite(jit(smooth), {lax.sin_p: xp.tanh}),
    "reaped": lambda jit: (
        lambda x: reap(jit(lambda x: sow(-x, tag="t", name="y")), tag="t")(x)["y"]
    ),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition(name):
    assert_allclose(
        COMPOSITIONS[name](on_xla)(X), COMPOSITIONS[name](lambda f: f)(xp.asarray(X)), 1e-12
    )


def test_a_call_keeps_its_back_end():
    assert isinstance(ferrule.vmap(doubled)(X), DeviceArray)
    assert "call(" in ferrule.jit(lambda x: doubled(x) + 1).lower(X).as_text()
    assert "custom_call" not in on_xla(ferrule.jit(xp.sin)).lower(X).as_text()


def test_a_checkpoint_is_hidden_from_xla():
    gradient = on_xla(ferrule.grad(ferrule.checkpoint(lambda x: xp.exp(x).sum())))
    assert "optimization_barrier" in gradient.lower(X).as_text()


def test_the_cotangents_of_slices_that_tile_an_axis_are_concatenated():
    def gradient(*cuts):
        return ferrule.grad(lambda x: sum((x[:, cut] ** n).sum() for n, cut in enumerate(cuts, 2)))

    x, s = np.linspace(1, 2, 1800).reshape(300, 6), np.s_
    tiling = gradient(s[:2], s[2:4], s[2:4], s[4:])
    assert "dynamic_update_slice" not in on_xla(tiling).lower(x).as_text()
    others = [
        gradient(s[:2], s[4:]),
        gradient(s[:4], s[2:]),
        gradient(s[:2], s[2:5:2], s[4:]),
        gradient(s[:2], s[2:3], s[4:]),
        gradient(s[:2], [2, 3], s[4:]),
        gradient(s[:2], s[:2], s[2:4], s[4:]),
        lambda x: xp.ones(x.shape).at[:100].add(x[200:]).at[200:].set(x[:100]).at[100:200].add(3),
    ]

    def each(x):
        return [f(x) for f in (tiling, *others)]

    assert_allclose(on_xla(each)(x), each(x), 1e-13)


def test_shapes_traces_once():
    traced = []

    def mean_step(x):
        traced.append(x.shape)
        return (x[1:] - x[:-1]).sum(0) / x.shape[0], xp.cumsum(x, 0)

    compiled = on_xla(mean_step, shapes=("n, 2",))
    for n in (4, 1, 9, 4):
        x = np.arange(2.0 * n).reshape(n, 2)
        assert_allclose(compiled(x)[0], (x[-1] - x[0]) / n)
        assert_allclose(compiled(x)[1], x.cumsum(0))
    assert "tensor<5x2xf64>" in compiled.lower(np.ones((5, 2))).as_text()
    assert len(traced) == 1


def test_symbolic_sizes_are_traced_once_under_transformations():
    traced = []
    norm = on_xla(lambda x: traced.append(x.shape) or xp.sum(x * x), shapes=("n",))
    for n in (2, 3):
        xs = np.arange(1.0 * n * n).reshape(n, n)
        derivatives, norms = ferrule.grad(norm)(xs[1]), ferrule.vmap(norm)(xs)
        assert isinstance(derivatives, DeviceArray) and isinstance(norms, DeviceArray)
        assert_allclose(derivatives, 2 * xs[1])
        assert_allclose(norms, (xs * xs).sum(1))
    assert len(traced) == 1


def test_a_platforms_own_rule_comes_first():
    p = ferrule.Primitive("sin")  # the name of a built-in gives it nothing of the built-in's
    p.def_abstract_eval(lambda x: x)
    p.def_lowering(lambda x: x + 1)
    p.def_lowering(xp.cos, platform="cuda")
    assert_array_equal(on_xla(p)(X), X + 1)
    assert "cosine" in stablehlo_text(ferrule.make_program(p)(X), "cuda")
    p.def_lowering(xp.negative, platform="cpu")
    assert_array_equal(on_xla(p)(X), -X)
    assert_array_equal(portably(p)(X), X + 1)


def test_six_independent_effects_run_in_order():
    seen = []

    def note(number, x):
        return ferrule.io_callback(lambda x: seen.append(number), None, x)

    def effects(x):
        for number in range(6):  # the earlier an effect, the longer its operand takes
            note(number, xp.sin(xp.ones(10 ** (5 - number)) * x).sum())

    on_xla(effects)(1.0)
    assert seen == list(range(6))


def test_effects_keep_their_order_through_loops_and_branches():
    def run(jit):
        seen = []

        def note(label, x):
            ferrule.io_callback(lambda x: seen.append((label, int(x))), None, x)
            return x

        def step(i):
            lax.cond(i == 1, lambda: note("branch", i), lambda: i)
            lax.map(lambda j: note("scan", j), xp.arange(2))
            return note("step", i) + 1

        jit(lambda n: (lax.while_loop(lambda i: note("test", i) < n, step, 0), note("end", n)))(2)
        return seen

    assert run(on_xla) == run(ferrule.jit)


def test_lenient_indexing_reaches_an_inner_function():
    read = ferrule.jit(lambda x, i: x[i])
    assert on_xla(ferrule.lenient_indexing(read))(X, 5) == X[2]
    with pytest.raises(IndexError):
        float(on_xla(read)(X, 5))


# --- Text and errors


def test_each_operation_has_its_line_and_scopes():
    def f(x):
        with ferrule.named_scope("outer"), ferrule.named_scope('in"ner\\\n}é'):
            return xp.sin(x), int(this_line().split(":")[1])

    y, line = on_xla(f)(X)
    (sine,) = [text for text in on_xla(f).lower(X).as_text().splitlines() if "sine" in text]
    assert sine.endswith(rf'loc("outer/in\22ner\5C\0A}}\C3\A9/sin"("{__file__}":{line}:0))')
    assert_allclose(y, np.sin(X))


def test_a_portable_module_names_what_needs_the_host():
    program, line = ferrule.make_program(lambda x: special.kv(2.0, x))(X), this_line()
    with pytest.raises(NeedsHostError, match=f"{line}: kv has no form"):
        stablehlo_text(program)


@pytest.mark.parametrize("name", ["custom_call", "and"], ids=["no such target", "ill-typed"])
def test_an_xla_error_points_at_the_users_line(monkeypatch, name):
    options = {"call_target_name": '"absent"'} if name == "custom_call" else {}
    monkeypatch.setitem(LOWERINGS, "tan", lambda x: operation(name, [x, x], x.type, **options))
    lines = []

    def step(i, x):
        y = xp.sin(x)
        y, _ = xp.tan(y), lines.append(this_line())
        return xp.cos(y)

    with pytest.raises(RuntimeError, match="XLA could not compile") as caught:
        on_xla(lambda x: lax.fori_loop(0, 5, step, x * x))(X)
    assert str(caught.value).startswith(lines[0])


@pytest.mark.parametrize("size", [2**22, 2**31])
def test_an_array_that_cannot_fit_points_at_its_line(size):
    huge, line = on_xla(lambda x: xp.full((size, size), x)), this_line()
    with pytest.raises(MemoryError, match=line):
        huge(1.0).block_until_ready()


def test_a_missing_device_names_the_install_command():
    with pytest.raises(RuntimeError, match=r"pip install 'jax\[tpu\]'"):
        ferrule.devices("tpu")


def test_without_jax_text_is_written_and_jit_names_the_extra():
    printed = run_python("""
        import sys
        sys.modules["jax"] = None
        import ferrule
        from ferrule.backends.xla.emit import stablehlo_text

        print(stablehlo_text(ferrule.make_program(ferrule.numpy.sin)(1.0)))
        try:
            ferrule.jit(abs, backend="xla")
        except ImportError as error:
            print(error)
    """)
    assert "stablehlo.sine" in printed and "pip install 'ferrule[xla]'" in printed


def test_operands_on_a_second_device_keep_the_program_there():
    printed = run_python("""
        import jax, ferrule
        jax.config.update("jax_num_cpu_devices", 2)
        first, second = (ferrule.device_put(1.0, device) for device in ferrule.devices("xla"))
        add = ferrule.jit(lambda x, y: x + y, backend="xla")
        print([(z.buffer.device.id, float(z)) for z in (add(first, second), add(second, first))])
    """)
    assert printed == "[(0, 2.0), (1, 2.0)]\n"
