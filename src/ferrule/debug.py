"""Looking at values while a program runs, under any transformation, without changing its result."""

from __future__ import annotations

import builtins
import functools
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.arguments import require_callable, unsupported
from ferrule.callbacks import PendingCall
from ferrule.core.primitive import Operands, Primitive, Tangents
from ferrule.core.source import located

__all__ = ["callback", "print"]


def callback(
    callback: Callable[..., object] | None = None,
    *args: object,
    ordered: bool = False,
    partitioned: bool = False,
    **kwargs: object,
) -> Any:
    """Call `callback(*args, **kwargs)` with NumPy arrays, each time the program gets here.

    Calls come in program order whatever `ordered` says, and once for each example under `vmap`.
    """
    if partitioned:
        raise unsupported("debug.callback", "partitioned")
    if callback is None and not args and not kwargs:
        return _callback
    require_callable("debug.callback", callback)
    assert callback is not None
    call, operands = PendingCall.of(callback, (args, kwargs))
    debug_callback_p(*operands, call=call)
    return None


_callback = callback


def print(
    fmt: str | None = None,
    *args: object,
    ordered: bool = False,
    partitioned: bool = False,
    skip_format_check: bool = False,
    **kwargs: object,
) -> Any:
    """Print `fmt.format(*args, **kwargs)`, each time the program gets here, as `callback` would.

    >>> import ferrule
    >>> ferrule.jit(lambda x: ferrule.debug.print("x = {:.3f}", x))(0.5)
    x = 0.500
    """
    if partitioned:
        raise unsupported("debug.print", "partitioned")
    if fmt is None and not args and not kwargs:
        return functools.partial(print, skip_format_check=skip_format_check)
    if not isinstance(fmt, str):
        raise TypeError(
            located(
                f"debug.print takes a format string first, not {type(fmt).__name__}. "
                'Write debug.print("x = {}", x).'
            )
        )
    if not skip_format_check:
        _FormatCheck().check(fmt, args, kwargs)

    def show(*values: object, **named: object) -> None:
        # One write, so that the lines of several processes do not mix.
        builtins.print(fmt.format(*values, **named) + "\n", end="", flush=True)

    call, operands = PendingCall.of(show, (args, kwargs), keep_numbers=True)
    debug_callback_p(*operands, call=call)
    return None


class _FormatCheck(string.Formatter):
    """Matches the fields of a format with its arguments, whose values are not known yet."""

    def check(self, fmt: str, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self._used: set[int | str] = set()
        try:
            self.vformat(fmt, args, kwargs)
        except (LookupError, ValueError) as error:
            raise ValueError(
                located(
                    f"debug.print cannot fill {fmt!r} from its arguments ({error!r}). "
                    "Give one for each field, and write a brace itself as {{ or }}."
                )
            ) from None
        if unused := [key for key in (*range(len(args)), *kwargs) if key not in self._used]:
            raise ValueError(
                located(
                    f"debug.print has no field in {fmt!r} for argument {unused[0]!r}. Add one, "
                    "and pass a plain string: an f-string is filled before the values exist."
                )
            )

    def get_field(
        self, field_name: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[str, int | str]:
        _, key = super().get_field(field_name.partition(".")[0].partition("[")[0], args, kwargs)
        self._used.add(key)
        return "", key

    def format_field(self, value: object, format_spec: str) -> str:
        return ""


debug_callback_p = Primitive("debug_callback", multiple_results=True, effect=True)
debug_callback_p._only_debugs = True
debug_callback_p.def_abstract_eval(lambda *operands, call: [])


@debug_callback_p.def_impl
def _run(*values: np.ndarray, call: PendingCall) -> list[np.ndarray]:
    call.run(*values)
    return []


@debug_callback_p.def_jvp(symbolic_zeros=True)
def _jvp(primals: Operands, tangents: Tangents, *, call: PendingCall) -> tuple[Operands, Tangents]:
    return debug_callback_p(*primals, call=call), []


@debug_callback_p.def_transpose
def _transpose(cotangents: Tangents, *operands: object, call: PendingCall) -> Tangents:
    """A transposed program never computes the values that the callback was to show."""
    return [None] * len(operands)
