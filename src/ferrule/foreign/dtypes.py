"""The `dtype=` option of a kernel, and the symbols that go with each choice of dtypes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from ferrule import ShapedArray
from ferrule.errors import located
from ferrule.extend import Dtypes, Signature
from ferrule.typing import DTypeLike

# A function's name, or one for each dtype.
Symbols: TypeAlias = str | Mapping[Any, str]


def names_each_dtype(dtype: object) -> TypeGuard[str]:
    return isinstance(dtype, str) and "->" in dtype


def parse_dtypes(dtype: DTypeLike, signature: Signature | None) -> Dtypes:
    """From text such as "int32,float64->float64" or, given a signature, one dtype for all."""
    if not names_each_dtype(dtype):
        assert signature is not None
        one = (parse_dtype(dtype),)
        return Dtypes(one * len(signature.operands), one * len(signature.results))
    operands, results = (
        tuple(parse_dtype(name.strip()) for name in side.split(",")) if side.strip() else ()
        for side in dtype.split("->", 1)
    )
    return Dtypes(operands, results)


def parse_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        parsed = None
    if parsed is None or parsed.names:
        raise TypeError(
            located(
                f'{dtype!r:.60} is not a dtype. Write one such as "float64", or one for each '
                'operand and result, as in "int32,float64->float64".'
            )
        )
    return ShapedArray((), parsed).dtype  # which refuses one that arrays cannot have


def symbols_by_dtypes(
    symbol: Symbols, dtype: DTypeLike | None, signature: Signature
) -> dict[Dtypes, str]:
    if isinstance(symbol, str):
        return {parse_dtypes("float64" if dtype is None else dtype, signature): symbol}
    if not (symbol and isinstance(symbol, Mapping)) or not all(
        isinstance(name, str) for name in symbol.values()
    ):
        raise TypeError(
            located(
                f"{symbol!r:.60} is not a symbol. Give the function's name, or one for each "
                'dtype, as in {"float32": "f32", "float64": "f64"}.'
            )
        )
    if dtype is not None:
        raise TypeError(
            located(
                "the keys of a dict of symbols are the dtypes, so dtype= has no meaning with one. "
                'Leave it out; a key may be as full as "int32,float32->float32".'
            )
        )
    return {parse_dtypes(key, signature): name for key, name in symbol.items()}
