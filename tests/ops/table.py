"""One row or more for every built-in primitive: how to call it, on what, and NumPy's answer."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from ferrule import Primitive, ShapedArray, ops
from ferrule.core.array import as_array

DTYPES = {
    "b": ["bool"],
    "i": ["int8", "int16", "int32", "int64"],
    "u": ["uint8", "uint16", "uint32", "uint64"],
    "f": ["float16", "float32", "float64"],
    "c": ["complex64", "complex128"],
}
ANY, NUMBER, ORDERED, REAL = "biufc", "iufc", "biuf", "iuf"


class Values(NamedTuple):
    """Stands for random values of the dtype under test. Floats lie between `low` and `high`."""

    shape: tuple[int, ...] = (2, 11)  # a whole vector and a remainder
    low: float = -2.0
    high: float = 2.0

    def draw(self, rng, dtype):
        dtype = np.dtype(dtype)
        if dtype.kind in "biu":
            low = -6 if dtype.kind == "i" and self.low < 0 else int(self.low > 0)
            return rng.integers(low, 2 if dtype.kind == "b" else 7, self.shape).astype(dtype)
        values = rng.uniform(self.low, self.high, self.shape)
        if dtype.kind == "c":
            values = values + 1j * rng.uniform(0.2, 1, self.shape)
        return np.asarray(values, dtype)


class Row(NamedTuple):
    """`operands` holds `Values`, or arrays that are used as they are."""

    primitive: Primitive
    function: Callable
    reference: Callable
    operands: tuple
    kinds: str
    note: str = ""
    # Applied to the extremes of each dtype too, in every combination.
    extremes: bool = False

    @property
    def name(self):
        return f"{self.primitive.name}-{self.note}" if self.note else self.primitive.name

    @property
    def dtypes(self):
        return [dtype for kind in self.kinds for dtype in DTYPES[kind]]

    def draw(self, rng, dtype):
        return [x.draw(rng, dtype) if isinstance(x, Values) else x for x in self.operands]


X, SCALAR, BLOCK = Values(), Values(()), Values((3, 4, 5))
POSITIVE, SMALL = Values(low=0.3), Values(low=-0.9, high=0.9)
MASK = np.arange(22).reshape(2, 11) % 3 == 0


def each(primitive, reference, *operands, note=""):
    """A row for an elementwise primitive, over all the dtypes that it takes."""
    operands = operands or (X,) * len(primitive.slopes)
    kinds = primitive.kinds.replace("O", "")  # opaque objects have tests of their own
    return Row(primitive, primitive, reference, operands, kinds, note, not note)


def row(primitive, reference, operands, kinds=ANY, note="", **params):
    def function(*operands):
        return primitive(*operands, **params)

    return Row(primitive, function, reference, operands, kinds, note)


def _power(x, y):
    if x.dtype.kind not in "iu":
        return np.power(x, y)
    # A negative power of an integer is truncated towards zero.
    modulus = 2 ** (8 * x.dtype.itemsize)
    exact = [
        pow(a, abs(b), modulus) if b >= 0 or abs(a) == 1 else 0
        for a, b in zip(x.ravel().tolist(), y.ravel().tolist(), strict=True)
    ]
    return np.array(exact, np.uint64).astype(x.dtype).reshape(x.shape)


def _complex(re, im):
    wide = np.result_type(re, np.float32)
    return np.stack([re, im], -1).astype(wide).view(np.result_type(wide, np.complex64))[..., 0]


def threefry_in_python(key, counter):
    """The cipher in plain integers, with the rounds in groups of four as its authors give them."""
    words = [key >> 32, key % 2**32]
    words.append(words[0] ^ words[1] ^ 0x1BD11BDA)
    a, b = (counter >> 32) + words[0], (counter + words[1]) % 2**32
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = (a + b) % 2**32
            b = (b * 2**turn + b // 2 ** (32 - turn)) % 2**32 ^ a
        a, b = (a + words[group % 3]) % 2**32, (b + words[(group + 1) % 3] + group) % 2**32
    return a * 2**32 + b


def _threefry(keys, counters):
    return np.array(list(map(threefry_in_python, keys.tolist(), counters.tolist())), np.uint64)


def _inside(x, position):
    return all(0 <= i < size for i, size in zip(position, x.shape, strict=False))


def _gather(x, *indices):
    result = np.zeros(indices[0].shape + x.shape[len(indices) :], x.dtype)
    for place in np.ndindex(indices[0].shape):
        if _inside(x, position := tuple(index[place] for index in indices)):
            result[place] = x[position]
    return result


def _scatter_row(combine, operation, kinds, *indices, note="", unique=False):
    def reference(x, update, *indices):
        result = x.copy()
        for place in np.ndindex(indices[0].shape):
            if _inside(x, position := tuple(index[place] for index in indices)):
                result[position] = operation(result[position], update[place])
        return result

    operands = BLOCK, Values(indices[0].shape + BLOCK.shape[len(indices) :]), *indices
    params = {"combine": combine, "unique": unique}
    return row(ops.scatter_p, reference, operands, kinds, combine + note, **params)


def _update_row(note, window, shape, starts, strides, *traced):
    for combine in ("set", "add"):

        def reference(x, update, *traced, combine=combine):
            result = x.copy()
            result[window] = update if combine == "set" else x[window] + update
            return result

        params = {"starts": starts, "strides": strides, "combine": combine}
        operands = BLOCK, Values(shape), *traced
        yield row(ops.update_slice_p, reference, operands, ANY, f"{combine}-{note}", **params)


def _dot_row(subscripts, left, right, summed, batch=((), ()), kinds=ANY):
    def reference(a, b):
        return np.einsum(subscripts, a, b)

    operands = Values(left), Values(right)
    note = f"{subscripts}-{np.prod(left)}"
    return row(
        ops.dot_general_p, reference, operands, kinds, note, dimension_numbers=(summed, batch)
    )


def _conversion_row(new_dtype):
    new_dtype = np.dtype(new_dtype)
    values = POSITIVE if new_dtype.kind == "u" else X
    kinds = ANY if new_dtype.kind == "c" else ORDERED
    primitive, note = ops.convert_element_type_p, new_dtype.name
    return row(
        primitive, lambda x: x.astype(new_dtype), (values,), kinds, note, new_dtype=new_dtype
    )


def _other_kind(x):
    return np.dtype(f"{'u' if x.dtype.kind == 'i' else 'i'}{x.dtype.itemsize}")


def _reduction_rows(primitive, function, kinds, on_nothing):
    for axes in ((0,), (2,), (0, 2), (0, 1, 2)):
        # Products of many values stay near 1, where every dtype can hold them.
        values = Values(BLOCK.shape, 0.6, 1.5) if function is np.prod else BLOCK

        def reference(x, axes=axes):
            wide = x.astype(np.float64) if x.dtype == np.float16 else x
            return np.asarray(function(wide, axes)).astype(x.dtype)

        yield row(primitive, reference, (values,), kinds, "".join(map(str, axes)), axes=axes)
    yield row(
        primitive,
        lambda x: np.full(2, on_nothing, x.dtype),
        (Values((2, 0)),),
        "f",
        "empty",
        axes=(1,),
    )


def _running_rows(primitive, function):
    for axis, reverse in ((1, False), (2, True)):

        def reference(x, axis=axis, flipped=(axis,) * reverse):
            return np.flip(function(np.flip(x, flipped), axis, x.dtype), flipped)

        yield row(primitive, reference, (BLOCK,), NUMBER, str(axis), axis=axis, reverse=reverse)


WORDS = np.random.default_rng(0).integers(0, 2**64, (2, 11), np.uint64)
REPEATS = np.array([[2, 0, 2], [1, 2, 0]]), np.array([[3, 1, 3], [0, 3, 2]])
STRAYS = np.array([1, -1, 3, 1, 2**40])

ELEMENTWISE = [
    each(ops.neg, np.negative),
    each(ops.add, np.add),
    each(ops.add, np.add, SCALAR, X, note="scalar"),
    each(ops.add_any, np.add, X, X, note="ordinary"),
    each(ops.sub, np.subtract),
    each(ops.mul, np.multiply),
    each(ops.mul, np.multiply, X, SCALAR, note="scalar"),
    each(ops.div, np.divide, X, POSITIVE),
    each(ops.div, np.divide, SCALAR, POSITIVE, note="scalar"),
    each(ops.floor, np.floor),
    each(ops.ceil, np.ceil),
    each(ops.trunc, np.trunc),
    each(ops.rint, np.rint),
    each(ops.floor_div, np.floor_divide, X, POSITIVE),
    each(ops.mod, np.remainder, X, POSITIVE),
    each(ops.rem, np.fmod, X, POSITIVE),
    each(ops.nextafter, np.nextafter),
    each(ops.sign, np.sign),
    each(ops.absolute, np.abs),
    each(ops.copysign, np.copysign),
    each(ops.maximum, np.maximum),
    each(ops.minimum, np.minimum),
    each(ops.power, _power, POSITIVE, X),
    *(
        row(ops.integer_pow, lambda x, y=y: x**y, (X,), NUMBER if y >= 0 else "fc", str(y), y=y)
        for y in (0, 1, 2, 5, -2)
    ),
    each(ops.sqrt, np.sqrt, POSITIVE),
    each(ops.cbrt, np.cbrt, POSITIVE),
    each(ops.exp, np.exp),
    each(ops.exp2, np.exp2),
    each(ops.expm1, np.expm1),
    each(ops.log, np.log, POSITIVE),
    each(ops.log2, np.log2, POSITIVE),
    each(ops.log10, np.log10, POSITIVE),
    each(ops.log1p, np.log1p, POSITIVE),
    each(ops.logistic, lambda x: special.expit(x.astype(np.float64)).astype(x.dtype)),
    each(ops.logaddexp, np.logaddexp),
    each(ops.sin, np.sin),
    each(ops.cos, np.cos),
    each(ops.tan, np.tan, SMALL),
    each(ops.asin, np.arcsin, SMALL),
    each(ops.acos, np.arccos, SMALL),
    each(ops.atan, np.arctan, POSITIVE),
    each(ops.atan2, np.arctan2),
    each(ops.hypot, np.hypot),
    each(ops.sinh, np.sinh),
    each(ops.cosh, np.cosh),
    each(ops.tanh, np.tanh),
    each(ops.asinh, np.arcsinh),
    each(ops.acosh, np.arccosh, Values(low=1.2, high=3)),
    each(ops.atanh, np.arctanh, SMALL),
    each(ops.eq, np.equal),
    each(ops.ne, np.not_equal),
    each(ops.lt, np.less),
    each(ops.le, np.less_equal),
    each(ops.gt, np.greater),
    each(ops.ge, np.greater_equal),
    each(ops.is_finite, np.isfinite),
    each(ops.bitwise_not, np.invert),
    each(ops.bitwise_and, np.bitwise_and),
    each(ops.bitwise_or, np.bitwise_or),
    each(ops.bitwise_xor, np.bitwise_xor),
    each(ops.shift_left, np.left_shift),
    each(ops.shift_right, np.right_shift),
    each(ops.select, np.where, MASK, X, X, note="arrays"),
    each(ops.select, np.where, MASK, SCALAR, X, note="scalar-value"),
    each(ops.select, np.where, np.array(False), X, X, note="scalar-choice"),
    each(ops.stop_gradient, np.copy),
    each(ops.real, np.real),
    each(ops.imag, np.imag),
    each(ops.conj, np.conj),
    each(ops.make_complex, _complex),
    *map(_conversion_row, ["bool", "int8", "int64", "uint32", "float16", "float64", "complex128"]),
    Row(
        ops.bitcast_convert_type_p,
        lambda x: ops.bitcast(x, _other_kind(x)),
        lambda x: x.view(_other_kind(x)),
        (X,),
        REAL,
    ),
    row(ops.threefry, _threefry, tuple(WORDS), "b"),
]


def _written_to_reserved(x):
    """Reserved room holds nothing until it is written."""
    room = ops.reserve_p(type=ShapedArray(x.shape, x.dtype))
    for source, target in ((0, 1), (1, 0)):
        room = ops.update_slice(room, ops.slice_axis(as_array(x), 0, source, 1), [target, 0])
    return room


STRUCTURAL = [
    row(ops.iota_p, lambda: np.arange(11), (), "b", size=11),
    row(ops.dimension_p, lambda: np.int64(7), (), "b", size=7),
    Row(ops.reserve_p, _written_to_reserved, lambda x: x[::-1], (X,), "biuf"),
    row(
        ops.broadcast_in_dim_p,
        lambda x: np.tile(x[:, None, :, None], (1, 2, 4, 5)),
        (Values((3, 1)),),
        shape=(3, 2, 4, 5),
        broadcast_dimensions=(0, 2),
    ),
    row(ops.reshape_p, lambda x: x.reshape(6, 1, 10), (BLOCK,), shape=(6, 1, 10)),
    row(ops.transpose_p, lambda x: np.einsum("ijk->kij", x), (BLOCK,), permutation=(2, 0, 1)),
    row(ops.rev_p, lambda x: x[::-1, :, ::-1], (BLOCK,), axes=(0, 2)),
    row(
        ops.concatenate_p,
        lambda *pieces: np.hstack(pieces),
        (X, Values((2, 0)), Values((2, 3))),
        axis=1,
    ),
    row(
        ops.slice_p,
        lambda x: x[1:, 2:3, ::2],
        (BLOCK,),
        note="fixed",
        starts=(1, 2, 0),
        sizes=(2, 1, 3),
        strides=(1, 1, 2),
    ),
    row(
        ops.slice_p,
        lambda x, i, j: x[1:2, :, 2::2],
        (BLOCK, np.array(1), np.array(9)),
        note="traced-and-clamped",
        starts=(None, 0, None),
        sizes=(1, 4, 2),
        strides=(1, 1, 2),
    ),
    *_update_row("fixed", np.s_[1:, 2:3, ::2], (2, 1, 3), (1, 2, 0), (1, 1, 2)),
    *_update_row(
        "traced", np.s_[:2, 1:2], (2, 1, 5), (None, None, 0), (1, 1, 1), np.array(-4), np.array(1)
    ),
    row(
        ops.check_bounds_p,
        lambda index, active: index % 4,
        (np.array([0, -1, 3, -4]), np.array(True)),
        "b",
        size=4,
        axis=0,
    ),
    row(ops.gather_p, _gather, (BLOCK, *REPEATS), note="repeats"),
    row(ops.gather_p, _gather, (BLOCK, STRAYS), note="strays"),
    row(ops.gather_p, _gather, (BLOCK, np.array(2)), "f", "scalar"),
    _scatter_row("set", lambda old, new: new, ANY, *REPEATS),
    _scatter_row("set", lambda old, new: new, "f", np.array([2, 0]), note="-unique", unique=True),
    _scatter_row("add", np.add, ANY, *REPEATS),
    _scatter_row("add", np.add, "f", STRAYS, note="-strays"),
    _scatter_row("mul", np.multiply, ANY, *REPEATS),
    _scatter_row("mul", np.multiply, "f", STRAYS, note="-strays"),
    _scatter_row("min", np.minimum, ORDERED, *REPEATS),
    _scatter_row("max", np.maximum, ORDERED, STRAYS),
    _dot_row("i,i->", (11,), (11,), ((0,), (0,))),
    _dot_row("i,j->ij", (3,), (5,), ((), ()), kinds="fc"),
    _dot_row("ij,jk->ik", (3, 4), (4, 5), ((1,), (0,))),
    _dot_row("ij,jk->ik", (40, 50), (50, 60), ((1,), (0,)), kinds="fc"),
    _dot_row("ij,jk->ik", (3, 0), (0, 5), ((1,), (0,)), kinds="f"),
    _dot_row("ibjk,klbj->bil", (2, 3, 4, 5), (5, 2, 3, 4), ((2, 3), (3, 0)), ((1,), (2,)), "fc"),
    *_reduction_rows(ops.reduce_sum_p, np.sum, NUMBER, 0),
    *_reduction_rows(ops.reduce_prod_p, np.prod, NUMBER, 1),
    *_reduction_rows(ops.reduce_max_p, np.max, ORDERED, -np.inf),
    *_reduction_rows(ops.reduce_min_p, np.min, ORDERED, np.inf),
    row(ops.argmax_p, lambda x: x.argmax(1), (BLOCK,), ORDERED, axis=1),
    row(ops.argmin_p, lambda x: x.argmin(2), (BLOCK,), ORDERED, axis=2),
    row(ops.argsort_p, lambda x: x.argsort(1, stable=True), (BLOCK,), axis=1),
    *_running_rows(ops.cumsum_p, np.cumsum),
    *_running_rows(ops.cumprod_p, np.cumprod),
]

ROWS = ELEMENTWISE + STRUCTURAL


def extremes(dtype, count):
    """`count` arrays that hold, between them, every combination of the dtype's edge cases."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = [0, limits.smallest_subnormal, 0.5, 1, 2.5, 3, limits.max, np.inf]
        values = [np.nan, *sizes, *(-float(size) for size in sizes)]
    elif dtype.kind == "b":
        values = [False, True]
    else:
        limits = np.iinfo(dtype)
        candidates = {limits.min, -7, -1, 0, 1, 2, limits.bits - 1, limits.bits, limits.max}
        values = sorted(value for value in candidates if value >= limits.min)
    return list(np.array(list(itertools.product(values, repeat=count)), dtype).T.copy())
