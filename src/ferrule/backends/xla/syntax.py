"""How StableHLO spells types, literals, attributes and source locations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ferrule.core.source import Source
from ferrule.core.types import ShapedArray

TOKEN = "!stablehlo.token"
_PLAIN = frozenset(range(ord(" "), ord("~") + 1)) - set(b'"\\')


def element_type(dtype: np.dtype[Any]) -> str:
    bits = 8 * dtype.itemsize
    if dtype.kind == "c":
        return f"complex<f{bits // 2}>"
    return {"b": "i1", "i": f"i{bits}", "u": f"ui{bits}", "f": f"f{bits}"}[dtype.kind]


def tensor_type(type: ShapedArray) -> str:
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in type.shape)
    return f"tensor<{sizes}{element_type(type.dtype)}>"


def quoted(text: str) -> str:
    """A string literal. Whatever `text` holds, it cannot end the literal or the line."""
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:02X}" for b in encoded) + '"'


def location(source: Source, name: str) -> str:
    """XLA's errors and profiles show the user's line, and the scopes followed by `name`."""
    stack = quoted("/".join((*source.scopes, name)))
    return f"loc({stack}({quoted(source.file)}:{source.line or 0}:0))"


def integer(number: Any) -> str:
    return f"{int(number)} : i64"


def boolean(flag: Any) -> str:
    return "true" if flag else "false"


def integers(numbers: Iterable[Any]) -> str:
    listed = ", ".join(str(int(number)) for number in numbers)
    return f"array<i64: {listed}>" if listed else "array<i64>"


def enumerator(kind: str, name: str) -> str:
    return f"#stablehlo<{kind} {name}>"


def record(kind: str, **fields: Any) -> str:
    """A structured attribute, whose fields are integers or lists of them."""
    listed = (f"{name} = {x if isinstance(x, int) else list(x)}" for name, x in fields.items())
    return f"#stablehlo.{kind}<{', '.join(listed)}>"


def layout(minor_to_major: Iterable[int]) -> str:
    axes = list(minor_to_major)
    return f"dense<{axes or ''}> : tensor<{len(axes)}xindex>"


def alias(result: int, operand: int, num_results: int) -> str:
    """Says that a custom call writes this result over that operand."""
    return record(
        "output_operand_alias",
        output_tuple_indices=[result] if num_results > 1 else [],
        operand_index=operand,
        operand_tuple_indices=[],
    )


def dense(values: np.ndarray) -> str:
    """A literal that keeps every bit of `values`."""
    return f"dense<{_elements(values)}> : {tensor_type(ShapedArray(values.shape, values.dtype))}"


def _elements(values: np.ndarray) -> str:
    if values.size == 0:
        return ""
    if values.size == 1 or not any(values.strides):
        return _number(values.flat[0])
    if values.dtype.kind == "b":  # the packed form of these differs between versions of MLIR
        return str(values.tolist()).lower()
    return f'"0x{values.tobytes().hex()}"'


def _number(number: Any) -> str:
    if number.dtype.kind == "c":
        return f"({_number(number.real)}, {_number(number.imag)})"
    if number.dtype.kind != "f":
        return str(number).lower()
    if not np.isfinite(number):
        return f"0x{int(number.view(f'u{number.itemsize}')):X}"
    return np.format_float_scientific(np.float64(number), trim="0")
