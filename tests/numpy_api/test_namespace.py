"""Every expression of the table gives NumPy's values and dtypes, eager and compiled."""

import inspect
import itertools
import operator
import re
import warnings

import numpy as np
import pytest
from numpy_api.comparison import assert_same
from numpy_api.expressions import ARRAYS, BINARY, BITWISE, GROUPS, UNARY

import ferrule
from ferrule import numpy as xp
from ferrule.core.verify import verify

DTYPES = [np.dtype(code) for code in "?bhilBHILefdFD"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def evaluate(expressions, namespace, arrays):
    return [eval(text, {"xp": namespace, "np": np, **arrays}) for text in expressions]


def check_group(group, found):
    for text, result in zip(GROUPS[group], found, strict=True):
        assert_same(result, evaluate([text], np, ARRAYS)[0], text)


@pytest.mark.parametrize("group", GROUPS)
def test_eager(group):
    found = evaluate(GROUPS[group], xp, ferrule.tree.map(xp.asarray, ARRAYS))
    check_group(group, found)
    assert not any(result.weak for result in ferrule.tree.leaves(found))


@pytest.mark.parametrize("group", GROUPS)
def test_compiled(group):
    def function(arrays):
        return evaluate(GROUPS[group], xp, arrays)

    verify(ferrule.make_program(function)(ARRAYS))
    check_group(group, ferrule.jit(function)(ARRAYS))


def test_every_function_is_in_the_table():
    used = set(re.findall(r"\.(\w+)\(", " ".join(itertools.chain(*GROUPS.values()))))
    questions = {"broadcast_shapes", "can_cast", "finfo", "iinfo", "iscomplexobj", "isrealobj"}
    questions |= {"ndim", "result_type", "shape", "size", "isdtype", "isscalar", "iterable"}
    unlike_numpy = {"fill_diagonal", "from_dlpack", "load", "place", "put", "put_along_axis"}
    ours = {
        name
        for name in xp.__all__
        if getattr(getattr(xp, name), "__module__", "").startswith("ferrule.numpy")
        and inspect.isfunction(getattr(xp, name))
    }
    assert ours - used == questions | unlike_numpy


@pytest.mark.parametrize("name", ["sum", "var", "std", "trace", "diagonal", "argsort", "copy"])
def test_methods_work_on_every_kind_of_tracer(name):
    """A tracer's own attributes must not hide a method."""

    def call(x):
        return getattr(x, name)()

    x = ARRAYS["sq"]
    assert_same(ferrule.jit(call)(x), call(x))
    assert_same(ferrule.vmap(call)(x[None])[0], call(x))
    assert_same(ferrule.jvp(call, (x,), (x,))[0], call(x))


def test_questions_about_traced_values():
    def ask(namespace, x):
        return [
            namespace.shape(x),
            namespace.ndim([x, x]),
            namespace.size(x),
            namespace.size(x, 1),
            namespace.broadcast_shapes(x.shape, 1, (3, 1, 1)),
            namespace.result_type(x, 1j),
            namespace.result_type(x, "int32", 2.0),
            namespace.can_cast(x, "float16"),
            namespace.finfo(x.dtype).eps,
            namespace.iinfo("int8").max,
            namespace.iscomplexobj(x),
            namespace.isrealobj(x),
            namespace.isdtype(x.dtype, ("bool", namespace.float32)),
            (namespace.isscalar(x), namespace.isscalar(2), namespace.iterable(x)),
            (x.itemsize, x.nbytes),
        ]

    def check(x):
        assert ask(xp, x) == ask(np, ARRAYS["f"])

    ferrule.make_program(check)(ARRAYS["f"])


def outcome(function, *operands):
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*operands)
    except TypeError:
        return None


def check_dtypes(name, operands):
    expected = outcome(getattr(np, name), *operands)
    found = outcome(getattr(xp, name), *operands)
    label = f"{name}{operands!r}"
    if expected is None:
        assert found is None, label
    else:
        assert found is not None, label
        assert_same(found, expected, label)


@pytest.mark.parametrize("name", UNARY)
def test_unary_functions_on_every_dtype(name):
    # NumPy's angle and sinc of small integers take their dtype from how they are written.
    dtypes = [d for d in DTYPES if d.kind in "fc" or name not in ("angle", "sinc")]
    for operand in [*(np.array([1, 2], dtype) for dtype in dtypes), 3, 0.5]:
        check_dtypes(name, (operand,))


@pytest.mark.parametrize("name", BINARY + BITWISE)
def test_binary_functions_on_mixed_dtypes(name):
    operands = [np.array([1, 2], code) for code in "?blBLefF"] + [True, 3, 0.5, 2j]
    for pair in itertools.product(operands, repeat=2):
        check_dtypes(name, pair)


def test_integer_comparisons_are_exact():
    signed = np.array([-(2**63), -1, 0, 2**53, 2**63 - 1])[:, None]
    unsigned = np.array([0, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)
    comparisons = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge

    def compare(s, u, small, number):
        pairs = (s, u), (u, s), (u, -1), (2**63, s), (u, number), (small, number)
        return [comparison(*pair) for comparison in comparisons for pair in pairs]

    arguments = signed, unsigned, np.array([0, 212, 255], np.uint8), -300
    expected = compare(*arguments)
    assert_same(compare(*map(xp.asarray, arguments[:3]), -300), expected)
    assert_same(ferrule.jit(compare)(*arguments), expected)


@pytest.mark.parametrize(
    ("text", "weak"),
    [
        ("k", True),
        ("2 * k + 0.5", True),
        ("-abs(k) ** 2 / k", True),
        ("(k > 0) * 2.0", True),
        ("k * np.float64(2)", False),
        ("xp.sin(k)", False),
        ("xp.asarray(k)", False),
        ("xp.positive(k)", False),
        ("xp.where(True, k, k)", False),
        ("k.reshape(())", False),
        ("k[...]", False),
    ],
)
def test_only_operators_keep_a_python_number_weak(text, weak):
    def scale(k, x):
        return eval(text, {"xp": xp, "np": np, "k": k}) * x

    assert ferrule.eval_shape(scale, 3.0, ARRAYS["f"]).dtype == ("float32" if weak else "float64")


def test_descending_sort_is_stable():
    assert_same(xp.argsort([1, 3, 1, 3], descending=True), np.array([1, 3, 0, 2]))
    assert_same(xp.sort([1, 3, 2], descending=True), np.array([3, 2, 1]))


def test_scalars_are_not_broadcast():
    program = ferrule.make_program(lambda x, k: xp.where(k > 0, x * k, 2))(ARRAYS["m"], 1.0)
    assert [e.primitive.name for e in program.equations] == ["gt", "mul", "select"]


@pytest.mark.parametrize(
    "text",
    [
        "xp.roll(m, 2, 1)",
        "xp.cross(m[:, :3], v[:3])",
        "xp.diag(xp.diag(m))",
        "[xp.pad(m, 2, mode) for mode in ('constant', 'edge', 'wrap', 'reflect', 'symmetric')]",
        "xp.repeat(xp.tile(m, 2), 3)",
        "t[::-2, None, n[0], 1:]",
        "m.at[1:, n[0]].multiply(2)",
        "m.at[m > 0].set(0)",
    ],
)
def test_regular_patterns_need_no_gather(text):
    program = ferrule.make_program(lambda arrays: evaluate([text], xp, arrays))(ARRAYS)
    assert not {"gather", "scatter"} & {e.primitive.name for e in program.equations}
