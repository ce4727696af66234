"""Running code on a CUDA stream, once for a whole batch. Only the XLA back end can.

This is what a "cuda" lowering binds. The code takes the batch count, device pointers to
operands and results, and then the `values`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from ferrule.core.primitive import Primitive, no_way_to_run
from ferrule.primitives.native import call_types


@dataclass(frozen=True, eq=False)
class CudaKernel:
    """A `__global__` function, which Ferrule launches.

    `code(architecture)` gives a cubin and the function's name in it. `shape(count, sizes)` gives
    the seven numbers of a launch: the grid, the block, and the bytes of dynamic shared memory.
    """

    name: str
    code: Callable[[str], tuple[bytes, str]]
    shape: Callable[[int, dict[str, int]], tuple[int, ...]]

    def __repr__(self) -> str:
        return self.name


def _cuda_primitive(name: str, effect: bool) -> Primitive:
    """`primitive(*operands; function, batch, sizes, results, values, aliases, passed, written)`.

    `function` is a `CudaKernel`, whose launch depends on the named `sizes`, or the `NativeFunction`
    of a launcher, which takes the stream first. Of the operands and then the results, it gets
    pointers to those in the range `passed`. A launch with no threads is an error unless the results
    numbered in `written` are empty. The rest is as for `native_call`.
    """
    primitive = Primitive(name, multiple_results=True, effect=effect)
    primitive.def_impl(_refuse)
    primitive.def_abstract_eval(call_types)
    return primitive


def _refuse(*operands: Any, function: Any, **others: Any) -> NoReturn:
    raise no_way_to_run(function.name, "cpu", ["cuda"])


cuda_call_p = _cuda_primitive("cuda_call", effect=False)
cuda_effect_p = _cuda_primitive("cuda_effect", effect=True)
