"""Kernels in CUDA C++, which Ferrule compiles, and launches on XLA's own stream.

The kernel takes the batch count as an `int64_t`, and then what a C kernel takes, with each pointer
to the whole batch. The user never sees a stream, and so cannot launch on the wrong one.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule import Array, Primitive
from ferrule.errors import located
from ferrule.extend import Dtypes, Size, native, require_callable
from ferrule.foreign.building import Source
from ferrule.foreign.dtypes import Symbols
from ferrule.foreign.machine_code import Call, MachineKernel
from ferrule.foreign.nvrtc import CudaSource
from ferrule.foreign.prototypes import Passed, require_fit
from ferrule.typing import DTypeLike

# Source is first compiled for this, so that mistakes show at once and on any machine.
_CHECKED_ON = "sm_90"
# These hold on every device that NVRTC supports.
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_BLOCK = (1024, 1024, 64)
_MOST_THREADS = 1024
_MOST_SHARED_BYTES = 48 * 1024


def cuda(
    source: Source,
    symbol: Symbols,
    signature: str,
    *,
    launch: Callable[..., Any],
    flags: Sequence[str] = (),
    dtype: DTypeLike | None = None,
    params: Mapping[str, DTypeLike] | None = None,
    scratch: str = "",
    aliases: Mapping[int, int] | None = None,
    zeroed: bool = True,
    parallel: bool = False,
    effect: bool = False,
) -> Primitive:
    """A primitive that launches the `__global__` function `symbol` in CUDA `source`.

    `launch(batch, **sizes)` returns `(grid, block)`, each an integer or up to three, and may add
    the bytes of dynamic shared memory. `flags` go to NVRTC. The other options are those of
    `c`, but each item of the batch has scratch arrays of its own.

    It runs under `jit(f, backend="xla")` on an NVIDIA GPU. `.cubin("sm_90")` gives its code.
    """
    require_callable("launch=", launch)
    kernel = _CudaKernel(
        symbol, signature, dtype, params, scratch, aliases, zeroed, parallel, effect
    )
    kernel.compile(CudaSource(source, flags), launch)
    return kernel


class _CudaKernel(MachineKernel):
    platform = "cuda"

    def compile(self, source: CudaSource, launch: Callable[..., Any]) -> None:
        symbols = list(self.symbols.values())
        self._build = build = functools.cache(lambda target: source.build(target, symbols))

        def code(symbol: str, architecture: str) -> tuple[bytes, str]:
            return build(architecture).cubin, build(architecture).entries[symbol].name

        self._kernels = {}
        for dtypes, symbol in self.symbols.items():
            entry = build(_CHECKED_ON).entries[symbol]
            declared = source.prototype(_CHECKED_ON, symbol, entry)
            operands = declared[2 : 2 + len(dtypes.operands)]
            text = f"void {symbol}({', '.join(map(str, declared[1:]))})"
            passed = [Passed("value", "batch", np.dtype(np.int64))]
            passed += [
                x._replace(role="value") if x.role == "size" else x for x in self.passed(dtypes)
            ]
            require_fit(symbol, str(self.signature), passed, declared, text, on_device=True)
            written = [1 + n for n, x in enumerate(operands) if not x.const]
            self.adopt(dtypes, passed, [x.size for x in declared[1:]], written)
            shape = functools.partial(_launch_shape, symbol, launch)
            self._kernels[dtypes] = native.CudaKernel(
                symbol, functools.partial(code, symbol), shape
            )

    def cubin(self, architecture: str = _CHECKED_ON) -> bytes:
        """The machine code of the whole source. Making it needs no GPU."""
        return self._build(architecture).cubin

    def _call(self, dtypes: Dtypes, sizes: Mapping[str, Size], call: Call) -> list[Array]:
        return native.call_cuda(self._kernels[dtypes], sizes=sizes, **call)


def _launch_shape(
    symbol: str, launch: Callable[..., Any], count: int, sizes: Mapping[str, int]
) -> tuple[int, ...]:
    returned = launch(count, **sizes)

    def complaint(fix: str) -> str:
        return located(f"the launch rule of {symbol} returned {returned!r:.80}. {fix}")

    try:
        grid, block, shared = (*returned, 0) if len(returned) == 2 else returned
        grid, block, shared = _three(grid), _three(block), operator.index(shared)
    except (TypeError, ValueError):
        fix = "Return (grid, block), each an integer or a tuple of up to three."
        raise TypeError(complaint(fix)) from None
    shape, limits = (*grid, *block, shared), (*_LARGEST_GRID, *_LARGEST_BLOCK, _MOST_SHARED_BYTES)
    fits = all(0 <= size <= limit for size, limit in zip(shape, limits, strict=True))
    if not fits or math.prod(block) > _MOST_THREADS:
        raise ValueError(
            complaint(
                f"Keep the grid within {_LARGEST_GRID}, the block within {_LARGEST_BLOCK} and "
                f"{_MOST_THREADS} threads, and shared memory within {_MOST_SHARED_BYTES} bytes."
            )
        )
    return shape


def _three(sizes: int | Sequence[int]) -> tuple[int, ...]:
    listed = tuple(map(operator.index, np.atleast_1d(sizes)))
    if not 1 <= len(listed) <= 3:
        raise ValueError(listed)
    return (*listed, 1, 1)[:3]
