"""NumPy's functions on Ferrule's arrays: ordinary Python over the primitives.

Results, dtypes and signatures are those of NumPy 2.
"""

# With a line for each name, this file would be a thousand lines long.
# isort: skip_file
# fmt: off
from ferrule.system.loading import load as _load
import typing as _typing

from numpy import (
    complexfloating, dtype, e, errstate, euler_gamma, floating, generic, get_printoptions,
    index_exp, inexact, inf, integer, issubdtype, nan, ndindex, newaxis, number, pi, printoptions,
    promote_types, s_, save, savez, set_printoptions, signedinteger, unsignedinteger,
)

from ferrule.core.array import Array
from ferrule.numpy import standard as _standard
from ferrule.numpy.arithmetic import (
    absolute, add, ceil, clip, conjugate, copysign, divide, divmod, fabs, fix, float_power, floor,
    floor_divide, fmax, fmin, fmod, heaviside, imag, maximum, minimum, modf, multiply, nan_to_num,
    negative, nextafter, positive, power, real, reciprocal, remainder, rint, round, sign, square,
    subtract, trunc,
)
from ferrule.numpy.bits import bitwise_count, frexp, gcd, lcm, ldexp, packbits, spacing, unpackbits
from ferrule.numpy.calculus import ediff1d, gradient, interp, trapezoid, unwrap
from ferrule.numpy.contraction import einsum
from ferrule.numpy.conversion import (
    array, asarray, ascontiguousarray, astype, copy, from_dlpack, frombuffer, fromiter, load,
)
from ferrule.numpy.convolution import convolve, correlate
from ferrule.numpy.covariance import corrcoef, cov
from ferrule.numpy.creation import (
    arange, empty, empty_like, full, full_like, geomspace, indices, linspace, logspace, meshgrid,
    ones, ones_like, zeros, zeros_like,
)
from ferrule.numpy.data_types import (
    can_cast, finfo, iinfo, iscomplexobj, isdtype, isrealobj, isscalar, iterable, result_type,
)
from ferrule.numpy.editing import (
    block, delete, fill_diagonal, insert, place, put, put_along_axis, resize, trim_zeros,
)
from ferrule.numpy.histograms import (
    bincount, histogram, histogram2d, histogram_bin_edges, histogramdd,
)
from ferrule.numpy.index_arrays import (
    c_, diag_indices, diag_indices_from, fromfunction, ix_, mask_indices, mgrid, ogrid, r_,
    ravel_multi_index, tril_indices, tril_indices_from, triu_indices, triu_indices_from,
    unravel_index,
)
from ferrule.numpy.indexing import take, take_along_axis
from ferrule.numpy.joining import (
    append, array_split, column_stack, concatenate, diff, dsplit, dstack, hsplit, hstack, repeat,
    split, stack, tile, unstack, vsplit, vstack,
)
from ferrule.numpy.logic import (
    bitwise_and, bitwise_or, bitwise_xor, equal, greater, greater_equal, invert, isclose, iscomplex,
    isfinite, isinf, isnan, isneginf, isposinf, isreal, left_shift, less, less_equal, logical_and,
    logical_not, logical_or, logical_xor, not_equal, right_shift, select, signbit, where,
)
from ferrule.numpy.mapping import apply_along_axis, apply_over_axes, piecewise, vectorize
from ferrule.numpy.matrices import diag, diagflat, diagonal, eye, identity, trace, tri, tril, triu
from ferrule.numpy.nan_reductions import (
    nanargmax, nanargmin, nancumprod, nancumsum, nanmax, nanmean, nanmin, nanprod, nanstd, nansum,
    nanvar,
)
from ferrule.numpy.occurrences import argwhere, flatnonzero, nonzero
from ferrule.numpy.padding import pad
from ferrule.numpy.polynomials import (
    poly, polyadd, polyder, polydiv, polyfit, polyint, polymul, polysub, polyval, roots, vander,
)
from ferrule.numpy.products import (
    cross, dot, inner, kron, matmul, matvec, outer, tensordot, vdot, vecdot, vecmat,
)
from ferrule.numpy.quantiles import (
    median, nanmedian, nanpercentile, nanquantile, percentile, quantile,
)
from ferrule.numpy.reductions import (
    all, allclose, any, argmax, argmin, array_equal, array_equiv, average, count_nonzero, cumprod,
    cumsum, cumulative_prod, cumulative_sum, max, mean, min, prod, ptp, std, sum, var,
)
from ferrule.numpy.scalar_types import (
    bool, complex128, complex64, float16, float32, float64, int16, int32, int64, int8, uint16,
    uint32, uint64, uint8,
)
from ferrule.numpy.searching import choose, compress, digitize, extract, searchsorted
from ferrule.numpy.sets import (
    intersect1d, isin, setdiff1d, setxor1d, union1d, unique, unique_all, unique_counts,
    unique_inverse, unique_values,
)
from ferrule.numpy.shapes import (
    atleast_1d, atleast_2d, atleast_3d, broadcast_arrays, broadcast_shapes, broadcast_to,
    expand_dims, flip, fliplr, flipud, matrix_transpose, moveaxis, ndim, ravel, reshape, roll,
    rollaxis, rot90, shape, size, squeeze, swapaxes, transpose,
)
from ferrule.numpy.sorting import argpartition, argsort, lexsort, partition, sort, sort_complex
from ferrule.numpy.tapers import bartlett, blackman, hamming, hanning, i0, kaiser
from ferrule.numpy.transcendental import (
    angle, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, cbrt, cos, cosh, deg2rad,
    exp, exp2, expm1, hypot, log, log10, log1p, log2, logaddexp, logaddexp2, rad2deg, sin, sinc,
    sinh, sqrt, tan, tanh,
)
# fmt: on

ndarray = Array
__array_api_version__ = _standard.API_VERSIONS[-1]
__array_namespace_info__ = _standard.NamespaceInfo

# Other spellings: NumPy's older ones, and the array API standard's.
abs = absolute
acos = arccos
acosh = arccosh
amax = max
amin = min
around = round
asanyarray = asarray
asin = arcsin
asinh = arcsinh
atan = arctan
atan2 = arctan2
atanh = arctanh
bitwise_invert = invert
bitwise_left_shift = left_shift
bitwise_not = invert
bitwise_right_shift = right_shift
concat = concatenate
conj = conjugate
degrees = rad2deg
mod = remainder
permute_dims = transpose
pow = power
radians = deg2rad
true_divide = divide

bool_ = bool
int_ = int64
intp = int64
intc = int32
uint = uint64
uintp = uint64
half = float16
single = float32
float_ = float64
double = float64
csingle = complex64
complex_ = complex128
cdouble = complex128

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "all", "allclose", "amax", "amin", "angle", "any",
    "append", "apply_along_axis", "apply_over_axes", "arange", "arccos", "arccosh", "arcsin",
    "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argpartition", "argsort",
    "argwhere", "around", "array", "array_equal", "array_equiv", "array_split", "asanyarray",
    "asarray", "ascontiguousarray", "asin", "asinh", "astype", "atan", "atan2", "atanh",
    "atleast_1d", "atleast_2d", "atleast_3d", "average", "bartlett", "bincount", "bitwise_and",
    "bitwise_count", "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "blackman", "block", "bool", "bool_", "broadcast_arrays",
    "broadcast_shapes", "broadcast_to", "c_", "can_cast", "cbrt", "cdouble", "ceil", "choose",
    "clip", "column_stack", "complex64", "complex128", "complex_", "complexfloating", "compress",
    "concat", "concatenate", "conj", "conjugate", "convolve", "copy", "copysign", "corrcoef",
    "correlate", "cos", "cosh", "count_nonzero", "cov", "cross", "csingle", "cumprod", "cumsum",
    "cumulative_prod", "cumulative_sum", "deg2rad", "degrees", "delete", "diag", "diag_indices",
    "diag_indices_from", "diagflat", "diagonal", "diff", "digitize", "divide", "divmod", "dot",
    "double", "dsplit", "dstack", "dtype", "e", "ediff1d", "einsum", "empty", "empty_like", "equal",
    "errstate", "euler_gamma", "exp", "exp2", "expand_dims", "expm1", "extract", "eye", "fabs",
    "fft", "fill_diagonal", "finfo", "fix", "flatnonzero", "flip", "fliplr", "flipud", "float16",
    "float32", "float64", "float_", "float_power", "floating", "floor", "floor_divide", "fmax",
    "fmin", "fmod", "frexp", "from_dlpack", "frombuffer", "fromfunction", "fromiter", "full",
    "full_like", "gcd", "generic", "geomspace", "get_printoptions", "gradient", "greater",
    "greater_equal", "half", "hamming", "hanning", "heaviside", "histogram", "histogram2d",
    "histogram_bin_edges", "histogramdd", "hsplit", "hstack", "hypot", "i0", "identity", "iinfo",
    "imag", "index_exp", "indices", "inexact", "inf", "inner", "insert", "int8", "int16", "int32",
    "int64", "int_", "intc", "integer", "interp", "intersect1d", "intp", "invert", "isclose",
    "iscomplex", "iscomplexobj", "isdtype", "isfinite", "isin", "isinf", "isnan", "isneginf",
    "isposinf", "isreal", "isrealobj", "isscalar", "issubdtype", "iterable", "ix_", "kaiser",
    "kron", "lcm", "ldexp", "left_shift", "less", "less_equal", "lexsort", "linalg", "linspace",
    "load", "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2", "logical_and",
    "logical_not", "logical_or", "logical_xor", "logspace", "mask_indices", "matmul",
    "matrix_transpose", "matvec", "max", "maximum", "mean", "median", "meshgrid", "mgrid", "min",
    "minimum", "mod", "modf", "moveaxis", "multiply", "nan", "nan_to_num", "nanargmax", "nanargmin",
    "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmedian", "nanmin", "nanpercentile",
    "nanprod", "nanquantile", "nanstd", "nansum", "nanvar", "ndarray", "ndim", "ndindex",
    "negative", "newaxis", "nextafter", "nonzero", "not_equal", "number", "ogrid", "ones",
    "ones_like", "outer", "packbits", "pad", "partition", "percentile", "permute_dims", "pi",
    "piecewise", "place", "poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul",
    "polysub", "polyval", "positive", "pow", "power", "printoptions", "prod", "promote_types",
    "ptp", "put", "put_along_axis", "quantile", "r_", "rad2deg", "radians", "ravel",
    "ravel_multi_index", "real", "reciprocal", "remainder", "repeat", "reshape", "resize",
    "result_type", "right_shift", "rint", "roll", "rollaxis", "roots", "rot90", "round", "s_",
    "save", "savez", "searchsorted", "select", "set_printoptions", "setdiff1d", "setxor1d", "shape",
    "sign", "signbit", "signedinteger", "sin", "sinc", "single", "sinh", "size", "sort",
    "sort_complex", "spacing", "split", "sqrt", "square", "squeeze", "stack", "std", "subtract",
    "sum", "swapaxes", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "trace",
    "transpose", "trapezoid", "tri", "tril", "tril_indices", "tril_indices_from", "trim_zeros",
    "triu", "triu_indices", "triu_indices_from", "true_divide", "trunc", "uint", "uint8", "uint16",
    "uint32", "uint64", "uintp", "union1d", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values", "unpackbits", "unravel_index", "unsignedinteger", "unstack",
    "unwrap", "vander", "var", "vdot", "vecdot", "vecmat", "vectorize", "vsplit", "vstack", "where",
    "zeros", "zeros_like",
]  # fmt: skip

if _typing.TYPE_CHECKING:
    from ferrule.numpy import fft, linalg
else:

    def __getattr__(name: str) -> object:
        """These two are loaded when they are first asked for."""
        if name not in ("fft", "linalg"):
            raise AttributeError(f"module 'ferrule.numpy' has no attribute {name!r}")
        return _load(f"ferrule.numpy.{name}")


# Array's operators and methods are the functions above, so they are installed last.
from ferrule.numpy import methods  # noqa: E402, F401
