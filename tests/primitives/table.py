"""One row or more for every built-in primitive: how to call it, on what, and NumPy's answer."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from ferrule import Primitive, ShapedArray
from ferrule import primitives as prims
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
    operands = operands or (X,) * primitive.arity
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
    return row(prims.scatter_p, reference, operands, kinds, combine + note, **params)


def _update_row(note, window, shape, starts, strides, *traced):
    for combine in ("set", "add"):

        def reference(x, update, *traced, combine=combine):
            result = x.copy()
            result[window] = update if combine == "set" else x[window] + update
            return result

        params = {"starts": starts, "strides": strides, "combine": combine}
        operands = BLOCK, Values(shape), *traced
        yield row(prims.update_slice_p, reference, operands, ANY, f"{combine}-{note}", **params)


def _dot_row(subscripts, left, right, summed, batch=((), ()), kinds=ANY):
    def reference(a, b):
        return np.einsum(subscripts, a, b)

    operands = Values(left), Values(right)
    note = f"{subscripts}-{np.prod(left)}"
    return row(
        prims.dot_general_p, reference, operands, kinds, note, dimension_numbers=(summed, batch)
    )


def _conv_row(x, kernel, places, strides, dilations, spreads, before):
    def reference(x, kernel):
        result = np.zeros((len(x), *places, *kernel.shape[-2:]), x.dtype)
        for place, tap in itertools.product(np.ndindex(places), np.ndindex(kernel.shape[:-3])):
            met = np.multiply(place, strides) + np.multiply(tap, dilations) - before
            at, gap = np.divmod(met, spreads)
            if not gap.any() and (at >= 0).all() and (at < x.shape[1:-2]).all():
                result[:, *place] += np.einsum("ngc,cgo->ngo", x[:, *at], kernel[tap])
        return result

    params = {"strides": strides, "dilations": dilations, "spreads": spreads, "before": before}
    operands, note = (Values(x), Values(kernel)), "x".join(map(str, kernel))
    return row(prims.conv_p, reference, operands, ANY, note, places=places, **params)


def _conversion_row(new_dtype):
    new_dtype = np.dtype(new_dtype)
    values = POSITIVE if new_dtype.kind == "u" else X
    kinds = ANY if new_dtype.kind == "c" else ORDERED
    primitive, note = prims.convert_element_type_p, new_dtype.name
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
    each(prims.neg, np.negative),
    each(prims.add, np.add),
    each(prims.add, np.add, SCALAR, X, note="scalar"),
    each(prims.add_any, np.add, X, X, note="ordinary"),
    each(prims.sub, np.subtract),
    each(prims.mul, np.multiply),
    each(prims.mul, np.multiply, X, SCALAR, note="scalar"),
    each(prims.div, np.divide, X, POSITIVE),
    each(prims.div, np.divide, SCALAR, POSITIVE, note="scalar"),
    each(prims.floor, np.floor),
    each(prims.ceil, np.ceil),
    each(prims.trunc, np.trunc),
    each(prims.rint, np.rint),
    each(prims.floor_div, np.floor_divide, X, POSITIVE),
    each(prims.mod, np.remainder, X, POSITIVE),
    each(prims.rem, np.fmod, X, POSITIVE),
    each(prims.nextafter, np.nextafter),
    each(prims.sign, np.sign),
    each(prims.absolute, np.abs),
    each(prims.copysign, np.copysign),
    each(prims.maximum, np.maximum),
    each(prims.minimum, np.minimum),
    each(prims.power, _power, POSITIVE, X),
    *(
        row(prims.integer_pow, lambda x, y=y: x**y, (X,), NUMBER if y >= 0 else "fc", str(y), y=y)
        for y in (0, 1, 2, 5, -2)
    ),
    each(prims.sqrt, np.sqrt, POSITIVE),
    each(prims.cbrt, np.cbrt, POSITIVE),
    each(prims.exp, np.exp),
    each(prims.exp2, np.exp2),
    each(prims.expm1, np.expm1),
    each(prims.log, np.log, POSITIVE),
    each(prims.log2, np.log2, POSITIVE),
    each(prims.log10, np.log10, POSITIVE),
    each(prims.log1p, np.log1p, POSITIVE),
    each(prims.logistic, lambda x: special.expit(x.astype(np.float64)).astype(x.dtype)),
    each(prims.logaddexp, np.logaddexp),
    each(prims.sin, np.sin),
    each(prims.cos, np.cos),
    each(prims.tan, np.tan, SMALL),
    each(prims.asin, np.arcsin, SMALL),
    each(prims.acos, np.arccos, SMALL),
    each(prims.atan, np.arctan, POSITIVE),
    each(prims.atan2, np.arctan2),
    each(prims.hypot, np.hypot),
    each(prims.sinh, np.sinh),
    each(prims.cosh, np.cosh),
    each(prims.tanh, np.tanh),
    each(prims.asinh, np.arcsinh),
    each(prims.acosh, np.arccosh, Values(low=1.2, high=3)),
    each(prims.atanh, np.arctanh, SMALL),
    each(prims.eq, np.equal),
    each(prims.ne, np.not_equal),
    each(prims.lt, np.less),
    each(prims.le, np.less_equal),
    each(prims.gt, np.greater),
    each(prims.ge, np.greater_equal),
    each(prims.is_finite, np.isfinite),
    each(prims.bitwise_not, np.invert),
    each(prims.bitwise_and, np.bitwise_and),
    each(prims.bitwise_or, np.bitwise_or),
    each(prims.bitwise_xor, np.bitwise_xor),
    each(prims.shift_left, np.left_shift),
    each(prims.shift_right, np.right_shift),
    each(prims.select, np.where, MASK, X, X, note="arrays"),
    each(prims.select, np.where, MASK, SCALAR, X, note="scalar-value"),
    each(prims.select, np.where, np.array(False), X, X, note="scalar-choice"),
    each(prims.stop_gradient, np.copy),
    each(prims.real, np.real),
    each(prims.imag, np.imag),
    each(prims.conj, np.conj),
    each(prims.make_complex, _complex),
    *map(_conversion_row, ["bool", "int8", "int64", "uint32", "float16", "float64", "complex128"]),
    Row(
        prims.bitcast_convert_type_p,
        lambda x: prims.bitcast(x, _other_kind(x)),
        lambda x: x.view(_other_kind(x)),
        (X,),
        REAL,
    ),
    row(prims.threefry, _threefry, tuple(WORDS), "b"),
]


def _written_to_reserved(x):
    """Reserved room holds nothing until it is written."""
    room = prims.reserve_p(type=ShapedArray(x.shape, x.dtype))
    for source, target in ((0, 1), (1, 0)):
        room = prims.update_slice(room, prims.slice_axis(as_array(x), 0, source, 1), [target, 0])
    return room


STRUCTURAL = [
    row(prims.iota_p, lambda: np.arange(11), (), "b", size=11),
    row(prims.dimension_p, lambda: np.int64(7), (), "b", size=7),
    Row(prims.reserve_p, _written_to_reserved, lambda x: x[::-1], (X,), "biuf"),
    row(
        prims.broadcast_in_dim_p,
        lambda x: np.tile(x[:, None, :, None], (1, 2, 4, 5)),
        (Values((3, 1)),),
        shape=(3, 2, 4, 5),
        broadcast_dimensions=(0, 2),
    ),
    row(prims.reshape_p, lambda x: x.reshape(6, 1, 10), (BLOCK,), shape=(6, 1, 10)),
    row(prims.transpose_p, lambda x: np.einsum("ijk->kij", x), (BLOCK,), permutation=(2, 0, 1)),
    row(prims.rev_p, lambda x: x[::-1, :, ::-1], (BLOCK,), axes=(0, 2)),
    row(
        prims.concatenate_p,
        lambda *pieces: np.hstack(pieces),
        (X, Values((2, 0)), Values((2, 3))),
        axis=1,
    ),
    row(
        prims.slice_p,
        lambda x: x[1:, 2:3, ::2],
        (BLOCK,),
        note="fixed",
        starts=(1, 2, 0),
        sizes=(2, 1, 3),
        strides=(1, 1, 2),
    ),
    row(
        prims.slice_p,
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
        prims.check_bounds_p,
        lambda index, active: index % 4,
        (np.array([0, -1, 3, -4]), np.array(True)),
        "b",
        size=4,
        axis=0,
    ),
    row(prims.gather_p, _gather, (BLOCK, *REPEATS), note="repeats"),
    row(prims.gather_p, _gather, (BLOCK, STRAYS), note="strays"),
    row(prims.gather_p, _gather, (BLOCK, np.array(2)), "f", "scalar"),
    _scatter_row("set", lambda old, new: new, ANY, *REPEATS),
    _scatter_row("set", lambda old, new: new, "f", np.array([2, 0]), note="-unique", unique=True),
    _scatter_row("add", np.add, ANY, *REPEATS),
    _scatter_row("add", np.add, "f", STRAYS, note="-strays"),
    _scatter_row("mul", np.multiply, ANY, *REPEATS),
    _scatter_row("mul", np.multiply, "f", STRAYS, note="-strays"),
    _scatter_row("min", np.minimum, ORDERED, *REPEATS),
    _scatter_row("max", np.maximum, ORDERED, STRAYS),
    _conv_row((2, 5, 2, 2), (3, 2, 2, 2), (3,), (2,), (1,), (1,), (1,)),
    _conv_row((1, 3, 4, 1, 2), (2, 2, 2, 1, 1), (5, 2), (1, 1), (1, 2), (2, 1), (1, -1)),
    _dot_row("i,i->", (11,), (11,), ((0,), (0,))),
    _dot_row("i,j->ij", (3,), (5,), ((), ()), kinds="fc"),
    _dot_row("ij,jk->ik", (3, 4), (4, 5), ((1,), (0,))),
    _dot_row("ij,jk->ik", (40, 50), (50, 60), ((1,), (0,)), kinds="fc"),
    _dot_row("ij,jk->ik", (3, 0), (0, 5), ((1,), (0,)), kinds="f"),
    _dot_row("ibjk,klbj->bil", (2, 3, 4, 5), (5, 2, 3, 4), ((2, 3), (3, 0)), ((1,), (2,)), "fc"),
    *_reduction_rows(prims.reduce_sum_p, np.sum, NUMBER, 0),
    *_reduction_rows(prims.reduce_prod_p, np.prod, NUMBER, 1),
    *_reduction_rows(prims.reduce_max_p, np.max, ORDERED, -np.inf),
    *_reduction_rows(prims.reduce_min_p, np.min, ORDERED, np.inf),
    row(prims.argmax_p, lambda x: x.argmax(1), (BLOCK,), ORDERED, axis=1),
    row(prims.argmin_p, lambda x: x.argmin(2), (BLOCK,), ORDERED, axis=2),
    row(prims.argsort_p, lambda x: x.argsort(1, stable=True), (BLOCK,), axis=1),
    *_running_rows(prims.cumsum_p, np.cumsum),
    *_running_rows(prims.cumprod_p, np.cumprod),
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
