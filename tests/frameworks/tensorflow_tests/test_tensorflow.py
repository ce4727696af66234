"""`to_tensorflow`, against NumPy and the same functions in TensorFlow's own operations."""

import subprocess
import sys
import traceback

import bridged
import manual
import numpy as np
import pytest
import tensorflow as tf
from bridged import ROWS, X
from primitives import table
from primitives.test_table import assert_matches

import ferrule
import ferrule.numpy as xp
from ferrule import lax, science
from ferrule.bridges import to_tensorflow

MODES = {
    "eager": lambda f, **options: f,
    "graph": tf.function,
    "compiled": lambda f, **options: tf.function(f, jit_compile=True, **options),
}
every_mode = pytest.mark.parametrize("mode", MODES)
without_xla = pytest.mark.parametrize("mode", ["eager", "graph"])


def assert_same(found, expected, rtol=1e-9):
    def same(a, b):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol, rtol, strict=True)

    tf.nest.map_structure(same, found, expected, check_types=False)


def spec(*shape):
    return tf.TensorSpec(shape, tf.float64)


def gradient_of(f):
    """The gradient of the sum of the squares of what `f` gives."""

    def gradient(*inputs):
        inputs = [tf.convert_to_tensor(x) for x in inputs]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            total = sum(tf.reduce_sum(tf.abs(y) ** 2) for y in tf.nest.flatten(f(*inputs)))
        return tape.gradient(total, inputs)

    return gradient


def tf_recurrence(state, rows):
    sums = []
    for row in tf.unstack(rows):
        state = tf.sin(state**3 + row)
        sums.append(tf.reduce_sum(state * row))
    return state, tf.stack(sums)


def plain_recurrence():
    return to_tensorflow(bridged.recurrence(lambda x: x**3))


@pytest.mark.parametrize(
    ("mode", "kernel"), [*((mode, False) for mode in MODES), ("eager", True), ("graph", True)]
)
def test_values_and_gradients_to_second_order(mode, kernel):
    f = to_tensorflow(bridged.recurrence(bridged.c_cube())) if kernel else plain_recurrence()
    expected = tf_recurrence
    assert_same(MODES[mode](f)(X, ROWS), bridged.numpy_recurrence(X, ROWS))
    for _ in range(2):
        outside = gradient_of(MODES[mode](f))
        f, expected = gradient_of(f), gradient_of(expected)
        assert_same([MODES[mode](f)(X, ROWS), outside(X, ROWS)], [expected(X, ROWS)] * 2)


def test_jacobians_and_forward_mode():
    def derivatives(f):
        x, rows = tf.Variable(X), tf.constant(ROWS)
        with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(x, x * 2) as forward:
            y = f(x, rows)[1]
        return tape.jacobian(y, x), forward.jvp(y)

    assert_same(derivatives(plain_recurrence()), derivatives(tf_recurrence))


@every_mode
def test_trees_keywords_integers_and_booleans(mode):
    holder, f = tf.Module(), to_tensorflow(bridged.mixed)
    holder.tree = {"values": tf.Variable(np.float32(X)), "pair": (None, tf.Variable(X))}
    index, flag = np.int32([2, 0]), np.array([True, False])
    with tf.GradientTape() as tape:
        out = MODES[mode](lambda i, flag: f(holder.tree, i, flag, scale=2.0))(index, flag)
    picked = np.float32([2, -2]) * np.float32(X)[index]
    assert_same(out, {"picked": picked, "rest": (index + 1, ~flag, X)})
    assert_same(tape.gradient(out["picked"], holder.tree["values"]), np.float32([-2, 0, 2]))


@every_mode
def test_dtypes_and_empty_arrays_cross_unchanged(mode):
    arrays = [np.array([0, 1, 1], name) for name in bridged.DTYPES] + [np.ones((0, 2))]
    f = MODES[mode](to_tensorflow(lambda xs: [x[::-1] for x in xs]))
    assert_same(f(arrays), [x[::-1] for x in arrays])


@every_mode
def test_complex_gradients_follow_tensorflow(mode):
    z, f = X * (1 - 2j), to_tensorflow(lambda z: z * z * xp.conj(z) + 1j)
    expected = gradient_of(lambda z: z * z * tf.math.conj(z) + 1j)(z)
    assert_same(MODES[mode](gradient_of(f))(z), expected)


@pytest.mark.parametrize("row", table.ROWS, ids=lambda row: row.name)
def test_every_primitive_can_be_in_a_graph(row):
    dtype = "float64" if "f" in row.kinds else row.dtypes[-1]
    operands = row.draw(np.random.default_rng(0), dtype)
    found = tf.function(to_tensorflow(lambda xs: row.function(*xs)))(operands)
    assert_matches(found, row.function(*map(xp.asarray, operands)))


CONTROL_FLOW = {
    "cond": lambda f, x: tf.cond(x[0] > 0, lambda: f(x), lambda: x),
    "while_loop": lambda f, x: tf.while_loop(
        lambda y: True, lambda y: [y * f(x)], [x], maximum_iterations=2
    ),
    "map_fn": lambda f, x: tf.map_fn(f, x),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_gradients_through_tensorflows_control_flow(name):
    def gradient(f):
        return gradient_of(tf.function(lambda x: CONTROL_FLOW[name](f, x)))(X)

    assert_same(gradient(to_tensorflow(xp.sin)), gradient(tf.sin))


def test_autograph_leaves_a_bridge_that_is_made_in_a_graph_alone():
    files = set()

    def note():
        files.update(frame.filename for frame in traceback.extract_stack()[-12:])

    @tf.function
    def model(x):
        return to_tensorflow(ferrule.jit(lambda x: (note(), xp.sin(x))[1]))(x)

    assert_same(model(X), np.sin(X))
    assert ferrule.jit.__code__.co_filename in files


@pytest.mark.parametrize("name", bridged.CLOSURES)
def test_closing_over_a_constant_and_over_a_gradient(name):
    def closing_over(c):
        return to_tensorflow(lambda x: bridged.CLOSURES[name](x, c))

    c = tf.constant(X)
    assert_same(closing_over(c)(2 * X), 2 * X**2)
    refused = pytest.raises(NotImplementedError, match="cannot close over")
    with refused:
        closing_over(tf.Variable(X))(X)
    with refused:
        gradient_of(lambda c: closing_over(c)(X))(X)
    with refused:
        tf.function(lambda c: closing_over(c)(X))(c)


ANY_SIZE = {
    "layer": lambda x: xp.tanh(x @ ROWS.T + 1).mean(0) * x.shape[0],
    "softmax": lambda x: ferrule.nn.softmax(x, axis=0),
    "scan": lambda x: bridged.recurrence(lambda x: x**3)(X, x),
    "scan along the batch": lambda x: bridged.recurrence(xp.cos)(x[:, 0], x.T),
    "stencil": lambda x: xp.pad(x[2:] - x[:-2], 1),
    "strides": lambda x: (x[::2], x[::-1, 1], x[-1], x.at[1::2].set(0.5)),
    "reshape": lambda x: xp.concatenate([x, x * x]).reshape(3, -1) * xp.arange(2 * x.shape[0]),
    "running": lambda x: (xp.cumsum(x, 0), xp.cumsum(x, 1)),
    "sort and gather": lambda x: (xp.sort(x, 0), x.T[xp.array([2, 0])], x[xp.argmax(x[:, 0])]),
    "branch": lambda x: lax.cond(x.sum() > 0, xp.sin, lambda x: x / x.shape[0], x),
    "while_loop": lambda x: lax.while_loop(lambda y: xp.sum(y * y) < 9, lambda y: 2 * y + x, x),
    "lif": lambda x: science.lif(2 * x.T, 0.0, 0.9),
    "solve": lambda x: xp.linalg.solve(x[:, :, None] * x[:, None] + xp.eye(3), x[..., None]),
}


@pytest.mark.parametrize("name", ANY_SIZE)
def test_sizes_that_are_none(name):
    f, ours = to_tensorflow(ANY_SIZE[name]), ANY_SIZE[name]
    total = ferrule.grad(lambda x: sum((y**2).sum() for y in ferrule.tree.leaves(ours(x))))
    both = tf.function(
        lambda x: (f(x), gradient_of(f)(x)), input_signature=[spec(None, 3)], jit_compile=True
    )
    for x in (ROWS, ROWS[:3]):
        expected = ferrule.tree.map(np.asarray, (ours(xp.asarray(x)), [total(x)]))
        assert_same(both(x), expected)


def test_unknown_sizes_are_equal_only_where_they_must_be():
    f = to_tensorflow(lambda a, b, c, d: (a + c, b * d))
    f = tf.function(f, input_signature=[spec(None)] * 4)
    assert_same(f(X, X[:2], X, X[:2]), (2 * X, X[:2] ** 2))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"to be equal.*3 2"):
        f(X, X, X[:2], X)


def test_sizes_that_are_too_small_are_refused():
    for f, message in ((lambda x: x[5], "out of range"), (lambda x: x[3:].max(), "max")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            tf.function(to_tensorflow(f), input_signature=[spec(None)])(X)


def test_an_empty_batch():
    f = tf.function(gradient_of(plain_recurrence()), input_signature=[spec(3), spec(None, 3)])
    assert_same(f(X, ROWS[:0]), [2 * X, ROWS[:0]])


def test_a_kernel_takes_sizes_that_are_none():
    f = gradient_of(to_tensorflow(bridged.c_cube()))
    assert_same(tf.function(f, input_signature=[spec(None, 3)])(ROWS), [6 * ROWS**5])


LOADER = """
import sys
sys.modules["ferrule"] = sys.modules["jax"] = None
import numpy as np, tensorflow as tf
model, rows = tf.saved_model.load(sys.argv[1]), tf.constant(np.load(sys.argv[1] + "/rows.npy"))
with tf.GradientTape() as tape:
    tape.watch(rows)
    state, sums = model.run(rows)
    total = tf.reduce_sum(state**2) + tf.reduce_sum(sums**2)
np.savez(sys.argv[1] + "/out.npz", state, sums, *tape.gradient(total, [model.start, rows]))
try:
    model.take(tf.constant(5))
except tf.errors.InvalidArgumentError as error:
    print(error.message)
"""


def test_a_graph_calls_python_if_tensorflows_private_modules_are_gone(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow.compiler.tf2xla.python", None)
    x = tf.constant([0.5, 2.0], tf.float64)
    np.testing.assert_allclose(tf.function(to_tensorflow(xp.sin))(x), np.sin(x))
    with pytest.raises(NotImplementedError, match="lacks a module that embeds StableHLO"):
        tf.function(to_tensorflow(xp.cos), jit_compile=True)(x)


def test_a_saved_model_needs_no_ferrule(tmp_path):
    f, take, model = plain_recurrence(), to_tensorflow(bridged.take), tf.Module()
    model.start = tf.Variable(X)
    model.run = tf.function(lambda rows: f(model.start, rows), input_signature=[spec(None, 3)])
    index = tf.TensorSpec((), tf.int32)
    model.take = tf.function(lambda i: take(model.start, i), input_signature=[index])
    tf.saved_model.save(model, tmp_path)
    np.save(tmp_path / "rows.npy", ROWS)
    done = subprocess.run(
        [sys.executable, "-c", LOADER, tmp_path], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    expected = [*bridged.numpy_recurrence(X, ROWS), *gradient_of(tf_recurrence)(X, ROWS)]
    assert_same(list(np.load(tmp_path / "out.npz").values()), expected)
    assert "IndexError" in done.stdout


def test_a_host_kernel_says_what_it_cannot_do(tmp_path):
    f, model = to_tensorflow(bridged.c_cube()), tf.Module()
    model.run = tf.function(f, input_signature=[spec(3)])
    assert_same(model.run(X), X**3)
    with pytest.raises(ValueError, match=r"cannot be saved: .* needs cube"):
        tf.saved_model.save(model, tmp_path)
    with pytest.raises(NotImplementedError, match=r"jit_compile=True cannot .* needs cube"):
        tf.function(f, jit_compile=True)(X)


def test_a_host_kernel_in_the_gradient_alone_cannot_be_saved(tmp_path):
    cube, model = bridged.c_cube(), tf.Module()
    f = ferrule.custom_vjp(lambda x: x**4 / 4)
    f.defvjp(lambda x: (x**4 / 4, x), lambda x, g: (cube(x) * g,))
    model.run = tf.function(to_tensorflow(f), input_signature=[spec(3)])
    with pytest.raises(ValueError, match=r"cannot be saved|Error when tracing gradients"):
        tf.saved_model.save(model, tmp_path)


@every_mode
def test_a_backward_rule_that_is_not_linear(mode):
    (gradient,) = MODES[mode](gradient_of(to_tensorflow(bridged.clip_gradient)))(X)
    assert_same(gradient, np.clip(2 * X, -1, 1))


@without_xla
def test_a_missing_derivative_matters_only_to_a_watched_operand(mode):
    cube = ferrule.foreign.c(bridged.SOURCE, "cube", "(n)->(n)")
    f = to_tensorflow(lambda x, data: x * cube(data))
    assert_same(MODES[mode](gradient_of(lambda x: f(x, X)))(X), [2 * X**7])
    with pytest.raises(NotImplementedError, match="def_vjp"):
        MODES[mode](gradient_of(f))(X, X)


def test_a_missing_derivative_of_a_finished_graph_is_nan():
    cube = ferrule.foreign.c(bridged.SOURCE, "cube", "(n)->(n)")
    by_x, by_data = gradient_of(tf.function(to_tensorflow(lambda x, data: x * cube(data))))(X, X)
    assert_same(by_x, 2 * X**7)
    assert np.isnan(by_data).all()


@without_xla
def test_effects_happen_once(mode):
    log = []
    assert_same(MODES[mode](gradient_of(to_tensorflow(bridged.noisy(log))))(X), [16 * X**3])
    MODES[mode](to_tensorflow(lambda: ferrule.debug.callback(lambda: log.append("alone"))))()
    assert log == ["note", "draw", "alone"]


@without_xla
def test_errors_come_out_with_their_message(mode):
    def walk(x, start):
        return lax.fori_loop(0, 4, lambda i, total: total + x[start + i], 0.0)

    in_graph = tf.errors.OpError if mode == "graph" else None
    message = r"test_tensorflow.py:\d+: index (3|i) is out of range for axis 0, which has size 3"
    with pytest.raises(in_graph or IndexError, match=message):
        MODES[mode](to_tensorflow(walk))(X, tf.constant(0))
    assert_same(MODES[mode](to_tensorflow(walk))(X, tf.constant(-2)), 2 * X[1] + X[2] + X[0])
    with pytest.raises(in_graph or ferrule.KernelError, match=r"cube.*7"):
        MODES[mode](to_tensorflow(bridged.c_cube()))(X * 1e4)


def test_under_jit_compile_a_bad_read_is_nan():
    assert np.isnan(MODES["compiled"](to_tensorflow(bridged.take))(X, tf.constant(5)))


def test_a_failed_check_ends_a_loop_and_spoils_every_result():
    @to_tensorflow
    def search(x, i):
        end = lax.while_loop(lambda k: x[k] != -7, lambda k: k + 1, i)
        return x.at[end].set(0), end

    written, end = MODES["compiled"](search)(X, tf.constant(0, tf.int64))
    assert np.isnan(written).all() and end == np.iinfo(np.int64).min
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"out of range.*\[i is\] \[3\]"):
        MODES["graph"](search)(X, tf.constant(0, tf.int64))


def test_a_graph_words_other_checks_with_their_numbers():
    count = tf.function(to_tensorflow(lambda n: ferrule.numpy.bincount(n, length=3)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"cannot count i\..*\[-4\]"):
        count(tf.constant([1, -4]))


BAD = {
    "dtype bfloat16": lambda: tf.ones(3, tf.bfloat16),
    "dtype string": lambda: tf.constant("one"),
    "dtype qint8": lambda: tf.constant([1], tf.qint8),
    "ragged": lambda: tf.ragged.constant([[1], []]),
    "not a tensor": object,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_are_named(message):
    with pytest.raises(TypeError, match=rf"tensorflow.py:\d+: argument 1 \(index\).*{message}"):
        to_tensorflow(bridged.take)(X, BAD[message]())


def test_an_unknown_rank_is_refused():
    with pytest.raises(TypeError, match="unknown number of axes"):
        tf.function(to_tensorflow(xp.sin)).get_concrete_function(tf.TensorSpec(None))


def test_manual():
    manual.run_examples("bridges.md", "tensorflow")
