"""Strict, low-level operations under JAX's names: control flow, windows and the primitives."""

from ferrule import ops
from ferrule.control import cond, cond_p, fori_loop, map, scan, scan_p, switch, while_loop, while_p
from ferrule.lax.operations import (
    dot_general,
    dynamic_slice,
    dynamic_update_slice,
    select,
    stop_gradient,
)

# The primitives, for interpreters to recognise. Their parameters are Ferrule's own.
abs_p = ops.absolute
acos_p = ops.acos
acosh_p = ops.acosh
add_p = ops.add
and_p = ops.bitwise_and
argmax_p = ops.argmax_p
argmin_p = ops.argmin_p
asin_p = ops.asin
asinh_p = ops.asinh
atan2_p = ops.atan2
atan_p = ops.atan
atanh_p = ops.atanh
bitcast_convert_type_p = ops.bitcast_convert_type_p
broadcast_in_dim_p = ops.broadcast_in_dim_p
cbrt_p = ops.cbrt
ceil_p = ops.ceil
complex_p = ops.make_complex
concatenate_p = ops.concatenate_p
conj_p = ops.conj
convert_element_type_p = ops.convert_element_type_p
cos_p = ops.cos
cosh_p = ops.cosh
cumprod_p = ops.cumprod_p
cumsum_p = ops.cumsum_p
div_p = ops.div
dot_general_p = ops.dot_general_p
eq_p = ops.eq
exp2_p = ops.exp2
exp_p = ops.exp
expm1_p = ops.expm1
floor_p = ops.floor
gather_p = ops.gather_p
ge_p = ops.ge
gt_p = ops.gt
imag_p = ops.imag
integer_pow_p = ops.integer_pow
iota_p = ops.iota_p
is_finite_p = ops.is_finite
le_p = ops.le
log1p_p = ops.log1p
log2_p = ops.log2
log_p = ops.log
logistic_p = ops.logistic
lt_p = ops.lt
max_p = ops.maximum
min_p = ops.minimum
mul_p = ops.mul
ne_p = ops.ne
neg_p = ops.neg
nextafter_p = ops.nextafter
not_p = ops.bitwise_not
or_p = ops.bitwise_or
pow_p = ops.power
real_p = ops.real
reduce_max_p = ops.reduce_max_p
reduce_min_p = ops.reduce_min_p
reduce_prod_p = ops.reduce_prod_p
reduce_sum_p = ops.reduce_sum_p
rem_p = ops.rem
reshape_p = ops.reshape_p
rev_p = ops.rev_p
round_p = ops.rint
scatter_p = ops.scatter_p
shift_left_p = ops.shift_left
sign_p = ops.sign
sin_p = ops.sin
sinh_p = ops.sinh
slice_p = ops.slice_p
sqrt_p = ops.sqrt
stop_gradient_p = ops.stop_gradient
sub_p = ops.sub
tan_p = ops.tan
tanh_p = ops.tanh
transpose_p = ops.transpose_p
xor_p = ops.bitwise_xor

__all__ = [
    "abs_p",
    "acos_p",
    "acosh_p",
    "add_p",
    "and_p",
    "argmax_p",
    "argmin_p",
    "asin_p",
    "asinh_p",
    "atan2_p",
    "atan_p",
    "atanh_p",
    "bitcast_convert_type_p",
    "broadcast_in_dim_p",
    "cbrt_p",
    "ceil_p",
    "complex_p",
    "concatenate_p",
    "cond",
    "cond_p",
    "conj_p",
    "convert_element_type_p",
    "cos_p",
    "cosh_p",
    "cumprod_p",
    "cumsum_p",
    "div_p",
    "dot_general",
    "dot_general_p",
    "dynamic_slice",
    "dynamic_update_slice",
    "eq_p",
    "exp2_p",
    "exp_p",
    "expm1_p",
    "floor_p",
    "fori_loop",
    "gather_p",
    "ge_p",
    "gt_p",
    "imag_p",
    "integer_pow_p",
    "iota_p",
    "is_finite_p",
    "le_p",
    "log1p_p",
    "log2_p",
    "log_p",
    "logistic_p",
    "lt_p",
    "map",
    "max_p",
    "min_p",
    "mul_p",
    "ne_p",
    "neg_p",
    "nextafter_p",
    "not_p",
    "or_p",
    "pow_p",
    "real_p",
    "reduce_max_p",
    "reduce_min_p",
    "reduce_prod_p",
    "reduce_sum_p",
    "rem_p",
    "reshape_p",
    "rev_p",
    "round_p",
    "scan",
    "scan_p",
    "scatter_p",
    "select",
    "shift_left_p",
    "sign_p",
    "sin_p",
    "sinh_p",
    "slice_p",
    "sqrt_p",
    "stop_gradient",
    "stop_gradient_p",
    "sub_p",
    "switch",
    "tan_p",
    "tanh_p",
    "transpose_p",
    "while_loop",
    "while_p",
    "xor_p",
]
