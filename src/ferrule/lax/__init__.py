"""Strict, low-level operations under JAX's names: control flow, windows and the primitives."""

from ferrule import primitives as prims
from ferrule.control import cond_p, scan_p, while_p
from ferrule.control.branches import cond, switch
from ferrule.jitting.eager_loops import fori_loop, map, scan, while_loop
from ferrule.lax import linalg
from ferrule.lax.arranging import (
    broadcast,
    broadcast_in_dim,
    broadcasted_iota,
    collapse,
    concatenate,
    expand_dims,
    full,
    full_like,
    iota,
    pad,
    reshape,
    rev,
    split,
    squeeze,
    transpose,
)
from ferrule.lax.convolution import (
    ConvDimensionNumbers,
    conv,
    conv_dimension_numbers,
    conv_general_dilated,
    conv_transpose,
    conv_with_general_padding,
    padtype_to_pads,
    reduce_window,
)
from ferrule.lax.cumulative import associative_scan, cumlogsumexp, cummax, cummin, cumprod, cumsum
from ferrule.lax.elementwise import (
    RoundingMethod,
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bessel_i0e,
    bessel_i1e,
    betainc,
    bitcast_convert_type,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cbrt,
    ceil,
    clamp,
    complex,
    conj,
    convert_element_type,
    cos,
    cosh,
    digamma,
    div,
    eq,
    erf,
    erf_inv,
    erfc,
    exp,
    exp2,
    expm1,
    floor,
    ge,
    gt,
    igamma,
    igammac,
    imag,
    integer_pow,
    is_finite,
    le,
    lgamma,
    log,
    log1p,
    log2,
    logistic,
    lt,
    max,
    min,
    mul,
    ne,
    neg,
    nextafter,
    polygamma,
    pow,
    real,
    reciprocal,
    rem,
    round,
    rsqrt,
    select,
    select_n,
    shift_left,
    shift_right_arithmetic,
    shift_right_logical,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    stop_gradient,
    sub,
    tan,
    tanh,
    zeta,
)
from ferrule.lax.gathering import (
    GatherDimensionNumbers,
    GatherScatterMode,
    ScatterDimensionNumbers,
    gather,
    scatter,
    scatter_add,
    scatter_max,
    scatter_min,
    scatter_mul,
)
from ferrule.lax.implicit import custom_linear_solve, custom_root, linear_solve_p
from ferrule.lax.ordering import argmax, argmin, sort, sort_key_val, top_k
from ferrule.lax.products import Precision, batch_matmul, dot, dot_general
from ferrule.lax.reductions import (
    reduce,
    reduce_and,
    reduce_max,
    reduce_min,
    reduce_or,
    reduce_prod,
    reduce_sum,
)
from ferrule.lax.result_shapes import (
    conv_general_shape_tuple,
    conv_transpose_shape_tuple,
    reduce_window_shape_tuple,
)
from ferrule.lax.slicing import (
    dynamic_index_in_dim,
    dynamic_slice,
    dynamic_slice_in_dim,
    dynamic_update_index_in_dim,
    dynamic_update_slice,
    dynamic_update_slice_in_dim,
    index_in_dim,
    slice,
    slice_in_dim,
)
from ferrule.numpy import broadcast_shapes

# The primitives, for interpreters to recognise. Their parameters are Ferrule's own.
abs_p = prims.absolute
acos_p = prims.acos
acosh_p = prims.acosh
add_p = prims.add
and_p = prims.bitwise_and
argmax_p = prims.argmax_p
argmin_p = prims.argmin_p
asin_p = prims.asin
asinh_p = prims.asinh
atan2_p = prims.atan2
atan_p = prims.atan
atanh_p = prims.atanh
bitcast_convert_type_p = prims.bitcast_convert_type_p
broadcast_in_dim_p = prims.broadcast_in_dim_p
cbrt_p = prims.cbrt
ceil_p = prims.ceil
complex_p = prims.make_complex
concatenate_p = prims.concatenate_p
conj_p = prims.conj
convert_element_type_p = prims.convert_element_type_p
cos_p = prims.cos
cosh_p = prims.cosh
cumprod_p = prims.cumprod_p
cumsum_p = prims.cumsum_p
div_p = prims.div
dot_general_p = prims.dot_general_p
eq_p = prims.eq
exp2_p = prims.exp2
exp_p = prims.exp
expm1_p = prims.expm1
floor_p = prims.floor
gather_p = prims.gather_p
ge_p = prims.ge
gt_p = prims.gt
imag_p = prims.imag
integer_pow_p = prims.integer_pow
iota_p = prims.iota_p
is_finite_p = prims.is_finite
le_p = prims.le
log1p_p = prims.log1p
log2_p = prims.log2
log_p = prims.log
logistic_p = prims.logistic
lt_p = prims.lt
max_p = prims.maximum
min_p = prims.minimum
mul_p = prims.mul
ne_p = prims.ne
neg_p = prims.neg
nextafter_p = prims.nextafter
not_p = prims.bitwise_not
or_p = prims.bitwise_or
pow_p = prims.power
real_p = prims.real
reduce_max_p = prims.reduce_max_p
reduce_min_p = prims.reduce_min_p
reduce_prod_p = prims.reduce_prod_p
reduce_sum_p = prims.reduce_sum_p
rem_p = prims.rem
reshape_p = prims.reshape_p
rev_p = prims.rev_p
round_p = prims.rint
scatter_p = prims.scatter_p
select_p = prims.select
shift_left_p = prims.shift_left
sign_p = prims.sign
sin_p = prims.sin
sinh_p = prims.sinh
slice_p = prims.slice_p
sqrt_p = prims.sqrt
stop_gradient_p = prims.stop_gradient
sub_p = prims.sub
tan_p = prims.tan
tanh_p = prims.tanh
transpose_p = prims.transpose_p
xor_p = prims.bitwise_xor

__all__ = [
    "ConvDimensionNumbers",
    "GatherDimensionNumbers",
    "GatherScatterMode",
    "Precision",
    "RoundingMethod",
    "ScatterDimensionNumbers",
    "abs",
    "abs_p",
    "acos",
    "acos_p",
    "acosh",
    "acosh_p",
    "add",
    "add_p",
    "and_p",
    "argmax",
    "argmax_p",
    "argmin",
    "argmin_p",
    "asin",
    "asin_p",
    "asinh",
    "asinh_p",
    "associative_scan",
    "atan",
    "atan2",
    "atan2_p",
    "atan_p",
    "atanh",
    "atanh_p",
    "batch_matmul",
    "bessel_i0e",
    "bessel_i1e",
    "betainc",
    "bitcast_convert_type",
    "bitcast_convert_type_p",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "broadcast",
    "broadcast_in_dim",
    "broadcast_in_dim_p",
    "broadcast_shapes",
    "broadcasted_iota",
    "cbrt",
    "cbrt_p",
    "ceil",
    "ceil_p",
    "clamp",
    "collapse",
    "complex",
    "complex_p",
    "concatenate",
    "concatenate_p",
    "cond",
    "cond_p",
    "conj",
    "conj_p",
    "conv",
    "conv_dimension_numbers",
    "conv_general_dilated",
    "conv_general_shape_tuple",
    "conv_transpose",
    "conv_transpose_shape_tuple",
    "conv_with_general_padding",
    "convert_element_type",
    "convert_element_type_p",
    "cos",
    "cos_p",
    "cosh",
    "cosh_p",
    "cumlogsumexp",
    "cummax",
    "cummin",
    "cumprod",
    "cumprod_p",
    "cumsum",
    "cumsum_p",
    "custom_linear_solve",
    "custom_root",
    "digamma",
    "div",
    "div_p",
    "dot",
    "dot_general",
    "dot_general_p",
    "dynamic_index_in_dim",
    "dynamic_slice",
    "dynamic_slice_in_dim",
    "dynamic_update_index_in_dim",
    "dynamic_update_slice",
    "dynamic_update_slice_in_dim",
    "eq",
    "eq_p",
    "erf",
    "erf_inv",
    "erfc",
    "exp",
    "exp2",
    "exp2_p",
    "exp_p",
    "expand_dims",
    "expm1",
    "expm1_p",
    "floor",
    "floor_p",
    "fori_loop",
    "full",
    "full_like",
    "gather",
    "gather_p",
    "ge",
    "ge_p",
    "gt",
    "gt_p",
    "igamma",
    "igammac",
    "imag",
    "imag_p",
    "index_in_dim",
    "integer_pow",
    "integer_pow_p",
    "iota",
    "iota_p",
    "is_finite",
    "is_finite_p",
    "le",
    "le_p",
    "lgamma",
    "linalg",
    "linear_solve_p",
    "log",
    "log1p",
    "log1p_p",
    "log2",
    "log2_p",
    "log_p",
    "logistic",
    "logistic_p",
    "lt",
    "lt_p",
    "map",
    "max",
    "max_p",
    "min",
    "min_p",
    "mul",
    "mul_p",
    "ne",
    "ne_p",
    "neg",
    "neg_p",
    "nextafter",
    "nextafter_p",
    "not_p",
    "or_p",
    "pad",
    "padtype_to_pads",
    "polygamma",
    "pow",
    "pow_p",
    "real",
    "real_p",
    "reciprocal",
    "reduce",
    "reduce_and",
    "reduce_max",
    "reduce_max_p",
    "reduce_min",
    "reduce_min_p",
    "reduce_or",
    "reduce_prod",
    "reduce_prod_p",
    "reduce_sum",
    "reduce_sum_p",
    "reduce_window",
    "reduce_window_shape_tuple",
    "rem",
    "rem_p",
    "reshape",
    "reshape_p",
    "rev",
    "rev_p",
    "round",
    "round_p",
    "rsqrt",
    "scan",
    "scan_p",
    "scatter",
    "scatter_add",
    "scatter_max",
    "scatter_min",
    "scatter_mul",
    "scatter_p",
    "select",
    "select_n",
    "select_p",
    "shift_left",
    "shift_left_p",
    "shift_right_arithmetic",
    "shift_right_logical",
    "sign",
    "sign_p",
    "sin",
    "sin_p",
    "sinh",
    "sinh_p",
    "slice",
    "slice_in_dim",
    "slice_p",
    "sort",
    "sort_key_val",
    "split",
    "sqrt",
    "sqrt_p",
    "square",
    "squeeze",
    "stop_gradient",
    "stop_gradient_p",
    "sub",
    "sub_p",
    "switch",
    "tan",
    "tan_p",
    "tanh",
    "tanh_p",
    "top_k",
    "transpose",
    "transpose_p",
    "while_loop",
    "while_p",
    "xor_p",
    "zeta",
]
