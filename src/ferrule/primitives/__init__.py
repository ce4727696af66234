"""The built-in primitives, one family a file, each with all its rules beside it.

These operations are strict: they neither promote dtypes nor broadcast, except scalars. The
families' rules need one another, so they call through this package: `ops.mul(x, y)`. An
elementwise primitive is called directly; the others have a function that skips needless work.
"""

# ruff: noqa: F401

from ferrule.primitives.arithmetic import (
    absolute,
    add,
    add_any,
    ceil,
    copysign,
    div,
    floor,
    floor_div,
    integer_pow,
    maximum,
    minimum,
    mod,
    mul,
    neg,
    nextafter,
    power,
    rem,
    rint,
    sign,
    sub,
    trunc,
)
from ferrule.primitives.conversion import (
    bitcast,
    bitcast_convert_type_p,
    conj,
    convert,
    convert_element_type_p,
    imag,
    make_complex,
    real,
)
from ferrule.primitives.creation import (
    dimension_p,
    full,
    instantiate,
    iota,
    iota_p,
    reserve_p,
    scalar,
    zeros_like,
)
from ferrule.primitives.elementwise import Elementwise, not_linear
from ferrule.primitives.indexing import (
    check_bounds,
    check_bounds_p,
    gather,
    gather_p,
    scatter,
    scatter_p,
)
from ferrule.primitives.logic import (
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    eq,
    except_where,
    ge,
    gt,
    is_finite,
    le,
    lt,
    ne,
    select,
    shift_left,
    shift_right,
    stop_gradient,
    surely_none,
)
from ferrule.primitives.products import dot_general, dot_general_p
from ferrule.primitives.random_bits import threefry
from ferrule.primitives.reductions import (
    argmax_p,
    argmin_p,
    identity,
    reduce_max,
    reduce_max_p,
    reduce_min,
    reduce_min_p,
    reduce_prod,
    reduce_prod_p,
    reduce_sum,
    reduce_sum_p,
)
from ferrule.primitives.sequences import argsort_p, cumprod, cumprod_p, cumsum, cumsum_p, shifted
from ferrule.primitives.shapes import (
    batch_at,
    batch_size,
    broadcast_in_dim,
    broadcast_in_dim_p,
    broadcast_to,
    concatenate,
    concatenate_p,
    moveaxis,
    reshape,
    reshape_p,
    rev,
    rev_p,
    transpose,
    transpose_p,
)
from ferrule.primitives.transcendental import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cbrt,
    cos,
    cosh,
    exp,
    exp2,
    expm1,
    hypot,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logistic,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from ferrule.primitives.windows import slice, slice_axis, slice_p, update_slice, update_slice_p
