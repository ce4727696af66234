"""The operations whose results must be exactly NumPy's."""

import itertools

import numpy as np
import pytest
from native.kernels import assert_identical, run, samples

from ferrule.backends.cpu.math.operations import COST, emit_operation, supports
from ferrule.backends.llvm.builder import Module
from ferrule.backends.llvm.target import target

DTYPES = [np.dtype(code) for code in "?bhiqBHIQefd"]


def truncated_power(base, exponent):
    reciprocal = np.where(abs(base) == 1, base ** (exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, base ** np.maximum(exponent, 0))


UNARY = {
    "neg": np.negative,
    "sign": np.sign,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": lambda x: np.rint(x) if x.dtype.kind == "f" else x,
    "trunc": np.trunc,
    "sqrt": np.sqrt,
    "is_finite": np.isfinite,
    "not": np.invert,
}
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floor_div": np.floor_divide,
    "mod": np.remainder,
    "rem": np.fmod,
    "pow": truncated_power,
    "max": np.maximum,
    "min": np.minimum,
    "copysign": np.copysign,
    "nextafter": np.nextafter,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
REFERENCES = UNARY | BINARY
CASES = [
    (name, dtype)
    for name, dtype in itertools.product(REFERENCES, DTYPES)
    if supports(name, dtype) and (name, dtype.kind) != ("pow", "f")
]


def assert_matches_numpy(name, operands, lane_counts=(1, 8)):
    expected = REFERENCES[name](*operands)
    for actual in run(name, operands, expected.dtype, lane_counts):
        if name in ("max", "min"):
            # Which of two zeros NumPy picks depends on the processor.
            np.testing.assert_array_equal(actual, expected)
        else:
            assert_identical(actual, expected)


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_operation(name, dtype):
    operands = samples(dtype, 1 if name in UNARY else 2, 300)
    assert_matches_numpy(name, operands, [1, target().vector_bytes // max(2, dtype.itemsize)])


@pytest.mark.parametrize("name", ["floor_div", "mod", "rem", "round"])
def test_operations_that_older_processors_leave_to_libm(name, processor):
    assert_matches_numpy(name, samples(np.dtype("float64"), 1 if name in UNARY else 2))


@pytest.mark.parametrize("name", ["floor_div", "mod", "rem", "pow", "shift_left", "shift_right"])
@pytest.mark.parametrize(
    "number", [*np.int32([0, 1, -1, 8, 7, 40, -(2**31)]), *np.uint8([8, 128, 255])], ids=repr
)
def test_constant_integer_operand(name, number):
    assert_matches_numpy(name, [*samples(number.dtype, 1, 100), number], [4])


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("number", np.array([0, 1.5, np.nan]))
def test_extremes_with_a_constant_propagate_nan(name, number):
    (x,) = samples(number.dtype, 1, 100)
    assert_matches_numpy(name, [x, number])
    assert_matches_numpy(name, [number, x])


@pytest.mark.parametrize(("source", "target"), list(itertools.product(DTYPES, DTYPES)), ids=str)
def test_convert(source, target):
    (x,) = samples(source, 1, 300)
    is_defined = np.full(x.shape, True)
    if source.kind == "f" and target.kind in "iu":
        wide, info = x.astype(np.float64), np.iinfo(target)
        is_defined = (wide >= info.min) & (wide < info.max + 1)
    scalar, vector = run("convert", [x], target, [1, 8])
    assert_identical(vector, scalar)
    assert_identical(vector[is_defined], x.astype(target)[is_defined])


def test_every_float16_and_every_tie_between_two(processor):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide = halves.astype(np.float64)
    ties = (wide[1:] + wide[:-1]) / 2
    near_ties = np.concatenate([wide, ties, np.nextafter(ties, 0), [65519.99, 65520]])
    for actual in run("convert", [halves], np.float64, [1, 8]):
        assert_identical(actual, wide)
    for source in (near_ties, near_ties.astype(np.float32)):
        for actual in run("convert", [source], np.float16, [1, 8]):
            assert_identical(actual, source.astype(np.float16))
    for actual in run("select", [halves > 1, halves, -halves], np.float16, [1, 8]):
        assert_identical(actual, np.where(halves > 1, halves, -halves))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_select_and_bitcast(dtype):
    a, b = samples(dtype, 2, 100)
    condition = np.random.default_rng(0).random(a.size) < 0.5
    for actual in run("select", [condition, a, b], dtype, [1, 8]):
        assert_identical(actual, np.where(condition, a, b))
    bits = a.view(f"u{dtype.itemsize}")
    assert_identical(*run("bitcast", [a], bits.dtype, [8]), bits)
    assert_identical(*run("bitcast", [bits], dtype, [8]), a)


def test_threefry_known_answers():
    keys = np.array([0, 0xFFFFFFFF_FFFFFFFF, 0x13198A2E_03707344], np.uint64)
    counters = np.array([0, 0xFFFFFFFF_FFFFFFFF, 0x243F6A88_85A308D3], np.uint64)
    answers = np.array([0x6B200159_99BA4EFE, 0x1CB996FC_BB002BE7, 0xC4923A9C_483DF7A0], np.uint64)
    for actual in run("threefry", [keys, counters], np.uint64, [1, 16]):
        assert_identical(actual, answers)


def test_every_operation_has_a_cost_and_a_dtype():
    assert set(REFERENCES) <= set(COST)
    assert all(any(supports(name, dtype) for dtype in DTYPES) for name in COST)


@pytest.mark.parametrize(("name", "dtype"), [("add", "c16"), ("add", "f2"), ("div", "i4")])
def test_unsupported_operations_are_refused(name, dtype):
    assert not supports(name, dtype)
    with pytest.raises(NotImplementedError, match=name):
        emit_operation(Module().function("f", "void", []), name, [], dtype, dtype)
