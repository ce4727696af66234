"""What differentiation needs for linear effects: messages, whose other end is another process.

A message has a tangent even where this process sees only zeros, since its peer may not. That
tangent must be left to the backward pass, and be batched in a Jacobian, exactly when the peer's is.
Both are decided by data dependence, so it is tied to an anchor: a scalar zero that a JVP trace
holds, and that is unknown or batched whenever the trace's real tangents are.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.primitive import Axes, Builtin, Operands, Primitive, Tangents
from ferrule.core.types import Linear, ShapedArray

ANCHOR = ShapedArray((), np.float32)


def is_message(primitive: Primitive) -> bool:
    return primitive.effect == "linear"


def communicates(effects: Iterable[Primitive]) -> bool:
    return any(map(is_message, effects))


# `tie(x, *anchors)` is `x`, which every transformation takes to depend on the anchors too.
tie_p = Builtin("tie")
tie_p.def_abstract_eval(lambda x, *anchors: x)
tie_p.def_impl(lambda x, *anchors: x)
tie_p.def_lowering(lambda x, *anchors: x)


def tied_zeros(like: Array | ShapedArray, anchors: Operands) -> Array:
    return tie_p.bind(prims.zeros_like(like), *anchors)


@tie_p.def_jvp(symbolic_zeros=True)
def _tie_jvp(primals: Operands, tangents: Tangents) -> tuple[Array, Array | None]:
    return tie_p.bind(*primals), tangents[0]


@tie_p.def_transpose(linear=(0,))
def _tie_transpose(cotangent: Array, x: Array | Linear, *anchors: object) -> Tangents:
    return [cotangent if isinstance(x, Linear) else None, *[None] * len(anchors)]


@tie_p.def_batching
def _tie_batch(operands: Operands, axes: Axes) -> tuple[Array, int]:
    x = prims.batch_at(operands[0], axes[0], prims.batch_size(operands, axes))
    return tie_p.bind(x, *operands[1:]), 0


# `in_step(x)` is `x`, treated as a message is: differentiated and batched on every process, even
# where it is a constant. It goes before an operation that has messages inside and rules of its own.
in_step_p = Primitive("in_step")
in_step_p.effect = "linear"
in_step_p.def_abstract_eval(lambda x: x)
in_step_p.def_lowering(lambda x: x)
in_step_p.def_transpose(lambda cotangent, x: (cotangent,))
in_step_p.def_batching(lambda operands, axes: (in_step_p.bind(*operands), axes[0]))


# `keep(tangent)` does nothing, and gives a zero cotangent. It makes an opaque backward rule run,
# with its messages, on a process that ignores the result.
keep_p = Primitive("keep", multiple_results=True)
keep_p.effect = "linear"  # set apart, since it alone is no reason to look for messages
keep_p.def_abstract_eval(lambda tangent: [])
keep_p.def_lowering(lambda tangent: [])
keep_p.def_transpose(lambda cotangents, tangent: (prims.zeros_like(tangent),))
keep_p.def_batching(lambda operands, axes: (keep_p.bind(*operands), []))
