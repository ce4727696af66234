"""The built-in primitives, one family a file, each with all its rules beside it.

These operations are strict: they neither promote dtypes nor broadcast, except scalars. An
elementwise primitive is called directly; the others have a function that skips needless work.

Rules are written in other primitives, so each family imports only from those before it:

    checks, shapes, broadcasting, elementwise, creation, logic, arithmetic, conversion, indexing,
    windows, sequences, reductions, products, lengths, transcendental, value_checks, size_checks

The other files follow those. This one only gathers names for the layers above, `linalg` and
`special` among them, which write `prims.mul(x, y)`.
"""

# ruff: noqa: F401

import sys

from ferrule.primitives.arithmetic import (
    add,
    ceil,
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
    rem,
    rint,
    sqrt,
    sub,
    trunc,
)
from ferrule.primitives.broadcasting import (
    batch_at,
    batch_size,
    broadcast_in_dim,
    broadcast_in_dim_p,
    broadcast_to,
    reduce_sum,
    reduce_sum_p,
)
from ferrule.primitives.conversion import (
    bitcast,
    bitcast_convert_type_p,
    conj,
    convert,
    imag,
    make_complex,
)
from ferrule.primitives.convolution import conv, conv_p
from ferrule.primitives.creation import full, instantiate, iota, iota_p, reserve_p, zeros_like
from ferrule.primitives.elementwise import (
    Elementwise,
    add_any,
    convert_element_type_p,
    dimension_p,
    not_linear,
    real,
    scalar,
)
from ferrule.primitives.indexing import gather, gather_p, scatter, scatter_p
from ferrule.primitives.lengths import absolute, copysign, hypot, sign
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
)
from ferrule.primitives.sequences import argsort_p, cumprod, cumprod_p, cumsum, cumsum_p, shifted
from ferrule.primitives.shapes import (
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
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logistic,
    power,
    sin,
    sinh,
    tan,
    tanh,
)
from ferrule.primitives.value_checks import check_bounds, check_bounds_p
from ferrule.primitives.windows import (
    concatenate,
    concatenate_p,
    pad,
    slice,
    slice_axis,
    slice_p,
    update_slice,
    update_slice_p,
)

if sys.platform == "win32":
    import ferrule.primitives.microsoft_complex
