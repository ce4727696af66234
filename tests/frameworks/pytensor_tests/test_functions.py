"""What callers of a compiled function rely on: state, ownership, errors and few compilations."""

import inspect
import pickle

import manual
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.ifelse import ifelse
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import Exp
from pytensor.tensor.elemwise import Elemwise

from ferrule.bridges import pytensor_mode
from ferrule.bridges.pytensor.specialising import Specialiser

x, y = pt.dvectors("x", "y")
k = pt.lscalar("k")
FIVE = np.arange(5.0)


def compiled(inputs, outputs, **options):
    return pytensor.function(inputs, outputs, mode=pytensor_mode(), **options)


def scan(step, **options):
    return pytensor.scan(step, return_updates=False, **options)


def test_the_manual():
    manual.run_examples("bridges.md", "pytensor")


# --- Specialising


@pytest.fixture
def traces(monkeypatch):
    """A list with an entry for each program that has been traced."""
    made, trace = [], Specialiser._trace
    monkeypatch.setattr(Specialiser, "_trace", lambda *args: made.append(1) or trace(*args))
    return made


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (x[k] * k, lambda n: FIVE[n] * n),
        (x[k : k + 2], lambda n: FIVE[n : n + 2]),
        (pt.arange(k, k + 2) * x[1], lambda n: [n, n + 1]),
        (x[x > k].set(0), lambda n: np.where(n < FIVE, 0, FIVE)),
        (x[pt.eq(x, k)], lambda n: [n]),
        (ifelse(k < 9, x[:2], x), lambda n: FIVE[:2]),
    ],
)
def test_an_integer_that_changes_no_shape_compiles_nothing(traces, output, expected):
    function = compiled([x, k], output)
    function(FIVE, 0)
    traces.clear()
    for n in (1, 2, 3):
        np.testing.assert_array_equal(function(FIVE, n), expected(n))
    assert not traces


def test_only_the_input_behind_a_shape_is_specialised_on(traces):
    scale = pt.lscalar("scale")
    function = compiled([x, k, scale], x[:k] * scale + pt.arange(k))
    for n in (2, 3):
        function(FIVE, n, 1)
    traces.clear()
    assert function(FIVE, 2, 10).tolist() == [0, 11]
    assert function(FIVE + 1, 3, -1).tolist() == [-1, -1, -1]
    assert not traces


@pytest.mark.parametrize(
    "output",
    [
        x[:k] @ pt.arange(pt.minimum(k, 9)),
        pt.arange(k) * 2.0,
        pt.ones(k).cumsum(),
        x[k:][::-1],
        x[x > k] ** 2,
        pt.nonzero(x < k)[0],
        pt.set_subtensor(x[:k], -x[:k]),
        pt.grad(pt.log(1 + x[:k]).sum() * (x[1:k] ** 2).sum(), x),
        pt.grad(pt.exp(x[x > k]).sum(), x),
    ],
)
def test_a_length_that_changes_stops_compiling(traces, output):
    function, data = compiled([x, k], output, on_unused_input="ignore"), np.arange(9.0)
    reference = pytensor.function(
        [x, k], output, Mode("py", "fast_compile"), on_unused_input="ignore"
    )
    for n in (2, 3):
        function(data, n)
    traces.clear()
    for n in range(12):
        np.testing.assert_allclose(function(data, n), reference(data, n), strict=True)
    assert not traces


def test_a_traced_length_may_outgrow_its_capacity_or_be_at_fault(traces):
    function = compiled([x, k], pt.ones(k) * x[:k].max())
    for n in (2, 3, 64, 65, 1000):
        assert function(FIVE, n).tolist() == [min(n, 5) - 1] * n
    with pytest.raises(ValueError):
        function(FIVE, 0)
    traces.clear()
    assert function(FIVE, 7).tolist() == [4] * 7 and not traces


def test_a_graph_that_cannot_be_padded_is_compiled_for_each_length():
    function = compiled([x, k], pt.linalg.det(pt.eye(k) + pt.outer(x[:k], x[:k])))
    for n in (2, 3, 4, 2):
        assert np.isclose(function(FIVE, n), 1 + FIVE[:n] @ FIVE[:n])


def test_a_shared_size_follows_set_value():
    size = pytensor.shared(np.int64(2))
    function = compiled([], pt.ones(size), updates={size: size + 1})
    assert [len(function()) for _ in range(2)] == [2, 3]
    size.set_value(1)
    assert len(function()) == 1


# --- State and ownership


def test_updates_see_old_values_and_results_alias_nothing():
    first, second = pytensor.shared(np.zeros(2)), pytensor.shared(np.ones(2))
    total = first + x
    function = compiled([x], [first, total, total, x], updates={first: second, second: total})
    given = np.array([2.0, 3.0])
    results = function(given)
    assert [r.tolist() for r in results] == [[0, 0], [2, 3], [2, 3], [2, 3]]
    for position, result in enumerate(results):
        result[:] = -position
    assert [r[0] for r in results] == [0, -1, -2, -3]
    assert first.get_value().tolist() == [1, 1]
    assert second.get_value().tolist() == given.tolist() == [2, 3]
    first.get_value(borrow=True)[0] = 7
    assert function(given)[0].tolist() == [7, 1]
    first.set_value(np.zeros(3))
    assert function([1, 2, 3])[1].tolist() == [1, 2, 3]


@pytest.mark.parametrize("size", [3, 100_000])
def test_results_are_the_callers_own(size):
    function, given = compiled([x], [x, x, pt.ones_like(x)]), np.ones(size)
    for _ in range(2):
        for result in function(given):
            assert (result == 1).all() and (given == 1).all()
            result[:] = 0


def test_a_failed_call_updates_nothing():
    count = pytensor.shared(0)
    function = compiled([x, k], x[k], updates={count: count + 1})
    with pytest.raises(IndexError):
        function(FIVE, 5)
    assert (function(FIVE, 4), count.get_value()) == (4, 1)


def test_constant_results_no_results_and_scalar_types():
    constant = compiled([], pt.ones(2))
    constant()[0] = 5
    assert constant().tolist() == [1, 1]
    count = pytensor.shared(0)
    assert compiled([], [], updates={count: count + 1})() == []
    assert count.get_value() == 1
    scalar = pytensor.scalar.float32()
    assert repr(compiled([scalar], scalar * scalar)(3)) == "np.float32(9.0)"


@pytest.mark.parametrize("trust_input", [False, True])
@pytest.mark.parametrize(
    "given", [FIVE[::-2], FIVE.astype(">f8"), np.broadcast_to(2.0, 3), FIVE[:0]]
)
def test_arrays_of_any_layout(given, trust_input):
    np.testing.assert_array_equal(compiled([x], x * 2, trust_input=trust_input)(given), given * 2)


def test_a_function_can_be_pickled_and_copied():
    offset = pytensor.shared(1.0)
    function = compiled([x, k], scan(pt.add, sequences=x[:k], outputs_info=offset))
    function(FIVE, 2)
    assert pickle.loads(pickle.dumps(function))(FIVE, 3).tolist() == [1, 2, 4]
    assert function.copy(swap={offset: pytensor.shared(0.0)})(FIVE, 3).tolist() == [0, 1, 3]


def test_print_runs_once_even_before_a_probe(capsys):
    shown = pytensor.printing.Print("seen")(x)
    assert compiled([x], shown[shown > 2])(FIVE).tolist() == [3, 4]
    assert capsys.readouterr().out.count("seen") == 1


# --- Random variables


def walk(rng):
    def step(position, rng):
        rng, draw = pt.random.normal(position, rng=rng).owner.outputs
        return draw, rng

    path, rng = scan(step, outputs_info=[x, rng], n_steps=k)
    return rng, path


def drawn(name, *parameters, **options):
    return lambda rng: getattr(pt.random, name)(*parameters, rng=rng, **options).owner.outputs


@pytest.mark.parametrize(
    ("build", "bits"),
    [
        (drawn("normal", x, size=(k, x.shape[0])), np.random.PCG64),
        (drawn("gamma", x + 1, scale=2, size=x.shape), np.random.MT19937),
        (drawn("poisson", x[:k]), np.random.Philox),
        (drawn("dirichlet", x + 1, size=k), np.random.SFC64),
        (drawn("multivariate_normal", x, pt.eye(5)), np.random.PCG64),
        (drawn("choice", x, size=k, replace=False), np.random.PCG64),
        (drawn("permutation", x), np.random.PCG64),
        (walk, np.random.PCG64),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_draws_are_those_of_the_generator(build, bits):
    streams = []
    for mode in (pytensor_mode(), Mode("py", "fast_compile")):
        rng = pytensor.shared(np.random.Generator(bits(1)))
        following, draw = build(rng)
        function = pytensor.function(
            [x, k], draw, mode, updates={rng: following}, on_unused_input="ignore"
        )
        stream = [function(FIVE, n) for n in (3, 3, 4)]
        rng.set_value(np.random.Generator(bits(1)))
        streams.append([*stream, function(FIVE, 3), rng.get_value().random()])
    for ours, theirs in zip(*streams, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, strict=True)
    first, second, _, reseeded, _ = streams[0]
    assert np.array_equal(first, reseeded) and not np.array_equal(first, second)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_generator_that_is_passed_in_is_left_alone():
    rng = pytensor.tensor.random.type.RandomGeneratorType()()
    given, twin = np.random.default_rng(3), np.random.default_rng(3)
    following, draw = compiled([rng], drawn("uniform")(rng))(given)
    assert draw == given.random() == twin.random()
    assert following.random() == twin.random()


# --- Errors


class Mystery(Op):
    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0]


class OtherExp(Exp):
    def __init__(self):
        vars(self).update(vars(pytensor.scalar.exp))

    def impl(self, x):
        return 1.0


@pytest.mark.parametrize(
    ("output", "name"),
    [
        (Mystery()(x), "Mystery"),
        (scan(lambda v, h: Mystery()(v + h), sequences=x, outputs_info=x[0]), "Mystery"),
        (ifelse(x[0] > 0, x, Mystery()(x)), "Mystery"),
        (Elemwise(OtherExp())(x), "OtherExp"),
    ],
)
def test_an_unsupported_operation_is_named_when_compiling(output, name):
    with pytest.raises(NotImplementedError, match=name):
        compiled([x], output)


def test_the_error_gives_the_line_that_made_the_operation():
    with pytest.raises(NotImplementedError, match=r"comes from test_functions.py:\d+"):
        compiled([x], Mystery()(x))


def positive(x):
    return CheckAndRaise(ArithmeticError, "must be positive")(x, (x > 0).all())


@pytest.mark.parametrize(
    ("output", "error", "message"),
    [
        (positive(x), ArithmeticError, "must be positive"),
        (positive(x.shape[0] - 5), ArithmeticError, "must be positive"),
        (scan(lambda v, h: positive(v * h), sequences=x, outputs_info=x[1]), ArithmeticError, "be"),
        (pt.specify_shape(x, k), AssertionError, "SpecifyShape"),
        (pt.specify_shape(x, 4), AssertionError, "SpecifyShape"),
        (x[k], IndexError, "7"),
        (x[pt.stack([k, 0])].inc(1), IndexError, "7"),
        (x[y > 0], IndexError, "boolean index"),
        (x + y, ValueError, "Runtime broadcasting"),
        (x[1:] + x, ValueError, "shape"),
        (x.reshape((k, -1)), ValueError, "shape"),
        (pt.zeros(-k), ValueError, "negative"),
        (scan(pt.add, sequences=x, outputs_info=x[0], n_steps=k), ValueError, "too short"),
    ],
)
def test_bad_values_raise(output, error, message):
    function = compiled([x, y, k], output, on_unused_input="ignore")
    with pytest.raises(error, match=message):
        function(FIVE, [1.0], 7)


def test_a_bad_index_gives_the_line_that_reads():
    function, line = compiled([x, k], x[k]), inspect.currentframe().f_lineno
    with pytest.raises(IndexError, match=f"test_functions.py:{line}: index 7"):
        function(FIVE, 7)


def test_a_check_in_the_other_branch_is_not_made():
    function = compiled([x, k], ifelse(k > 0, positive(x), -x))
    assert function(FIVE, 0)[1] == -1
    assert function(FIVE + 1, 1)[1] == 2
    with pytest.raises(ArithmeticError):
        function(FIVE, 1)


@pytest.mark.parametrize("other", [x[9], x.reshape((2, 3)).sum()])
def test_a_branch_that_is_not_taken_need_not_fit(other):
    function = compiled([x, k], ifelse(k > 0, x[1], other))
    assert function(FIVE, 1) == 1
    with pytest.raises((IndexError, ValueError)):
        function(FIVE, 0)


def test_a_long_chain_of_branches_is_traced_once():
    state = x
    for _ in range(25):
        state = ifelse(k > 0, state + 1, state * 2)
    assert compiled([x, k], state)(FIVE, 1)[0] == 25
