"""Compiles one operation into a loop over arrays, and makes inputs that are hard for it."""

import ctypes
import itertools

import numpy as np

from ferrule.backends.cpu.math.operations import emit_operation
from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I64, PTR, Module, Type, constant, scalar_type

MAX_LANES = 64


def write_loop(module, symbol, name, operands, result_dtype, lanes):
    """`symbol(count, result, *operands)`. An operand that is a NumPy scalar becomes a constant."""
    f = module.function(symbol, "void", [I64, PTR] + [PTR] * len(operands), internal=False)
    count, output, *inputs = f.parameters
    with f.count(0, count, lanes) as i:
        values = []
        for operand, pointer in zip(operands, inputs, strict=True):
            scalar, stored = scalar_type(operand.dtype), _stored(operand.dtype)
            if operand.ndim == 0:
                values.append(constant(operand, Type(scalar, lanes)))
            else:
                loaded = f.load(f.offset(pointer, stored, i), Type(stored, lanes))
                values.append(f.cast("trunc", loaded, scalar))
        result = emit_operation(f, name, values, operands[-1].dtype, result_dtype)
        assert result.type == Type(scalar_type(result_dtype), lanes)
        stored = _stored(result_dtype)
        f.store(f.cast("zext", result, stored), f.offset(output, stored, i))


def run(name, operands, result_dtype, lane_counts):
    """The operation's results, once for each number of lanes."""
    module = Module()
    symbols = [f"loop{lanes}" for lanes in lane_counts]
    for symbol, lanes in zip(symbols, lane_counts, strict=True):
        write_loop(module, symbol, name, operands, result_dtype, lanes)
    library = link.load(link.compile_object(module.text()), {}, symbols)
    count = max(operand.size for operand in operands)
    padded = [np.resize(operand, count + -count % MAX_LANES) for operand in operands]
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(operands) + 1))
    results = [np.empty(padded[0].size, result_dtype) for _ in symbols]
    for symbol, result in zip(symbols, results, strict=True):
        pointers = [array.ctypes.data for array in (result, *padded)]
        signature(library.address(symbol))(result.size, *pointers)
    return [result[:count] for result in results]


def _stored(dtype):
    return "i8" if np.dtype(dtype).kind == "b" else scalar_type(dtype)


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, -1, -2, -7, info.bits - 1, info.bits, info.bits + 1]
        numbers += [info.min, info.min + 1, info.max - 1, info.max]
        return np.array([n for n in numbers if info.min <= n <= info.max], dtype)
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.1, 0.5, 0.75, 1 - info.epsneg, 1]
    sizes += [1 + info.eps, 1.5, 2, 2.5, 3, 10, np.pi / 2, np.pi, 1 / info.eps + 1, 2.0**31]
    sizes += [2.0**63, 2.0**64, info.max / 1.5, info.max, np.inf, np.nan]
    sizes += [info.maxexp, *(np.log(info.max) + np.array([-0.1, 0.1, 0.6, 0.8, 1.2]))]
    sizes += list(np.log(info.smallest_subnormal) + np.array([-1, -0.5, 1]))
    return np.array([sign * size for size in sizes for sign in (1, -1)], dtype)


def random_values(dtype, rng, count):
    """Equal numbers from several scales, one of which is the whole range."""
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    anything = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    if dtype.kind in "iu":
        return np.concatenate([anything, rng.integers(-70, 70, count).astype(dtype)])
    # Arithmetic quietens signalling NaNs, which C's `pow` and `hypot` treat differently.
    groups = [anything * dtype.type(1)]
    groups += [rng.uniform(-size, size, count) for size in (1, 3, 20, 110, 760)]
    groups.append(rng.choice([-1, 1], count) * 2 ** rng.uniform(-45, 45, count))
    groups.append(1 + rng.choice([-1, 1], count) * 2 ** rng.uniform(-30, 0, count))
    groups.append(np.round(2 ** rng.uniform(0, 41, count)) * (np.pi / 2))
    groups.append(rng.integers(-40, 40, count))
    return np.concatenate([group.astype(dtype) for group in groups])


def samples(dtype, arity, count=1000):
    """Every combination of edge values, followed by random ones."""
    rng = np.random.default_rng(0)
    edges = np.array(list(itertools.product(edge_values(dtype), repeat=arity)), dtype)
    operands = []
    for column in edges.T:
        # Operands meet others both of their own scale and of any scale.
        alike, mixed = random_values(dtype, rng, count), random_values(dtype, rng, count)
        operands.append(np.concatenate([column, alike, rng.permutation(mixed)]))
    return operands


def assert_identical(actual, expected):
    """Equal, down to the signs of zeros."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        is_zero = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[is_zero]), np.signbit(expected[is_zero]))


def ulp_errors(actual, precise, scale=None):
    """Errors in units of the last place of `scale`, which by default is the true value."""
    info, rounded = np.finfo(actual.dtype), precise.astype(actual.dtype)
    size = np.abs(precise if scale is None else scale).clip(info.tiny, info.max)
    errors = np.abs(actual - precise) / np.ldexp(size.dtype.type(info.eps), np.frexp(size)[1] - 1)
    is_special = ~np.isfinite(rounded) | ~np.isfinite(actual) | (precise == 0)
    is_same = (actual == rounded) & (np.signbit(actual) == np.signbit(rounded))
    is_same |= np.isnan(actual) & np.isnan(rounded)
    return np.where(is_special, np.where(is_same, 0, np.inf), errors)
