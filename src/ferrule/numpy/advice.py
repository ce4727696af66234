"""Rewording an error for a value that is not known, by what its traceback shows was being done.

This waits until the error is shown, since Ferrule itself catches most of them.
"""

from __future__ import annotations

import contextlib
import dis
import sys
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType, TracebackType

from ferrule.core.errors import WRITING, ConcretizationError
from ferrule.core.source import Source, is_library
from ferrule.numpy.dispatch import HOW_TO_WRITE
from ferrule.system.loading import load

_HOW_TO_SHOW = 'To show it when the program runs, write ferrule.debug.print("{:.3f}", x).'


def reworded(error: ConcretizationError) -> str | None:
    """None if the message that it was raised with is the best there is."""
    entries = list(_entries(error.__traceback__))
    users = [n for n, entry in enumerate(entries) if _is_users(entry.tb_frame)]
    if not users:
        return None
    entry, purpose = entries[users[-1]], error._purpose
    inner = [each.tb_frame for each in entries[users[-1] :] if _is_scipys(each.tb_frame)]
    code = entry.tb_frame.f_code
    doing = max(
        (each for each in dis.get_instructions(code) if each.offset <= entry.tb_lasti),
        key=lambda each: each.offset,
    )
    is_store = doing.opname in ("STORE_SUBSCR", "STORE_SLICE") and "list index" not in purpose
    if inner or purpose.startswith("scipy."):
        purpose = _public_name(inner) if inner else purpose
        fix = _instead_of(purpose)
    elif is_store or purpose == WRITING:
        purpose, fix = WRITING, HOW_TO_WRITE
    elif purpose.startswith("the format") or (doing.opname, doing.argrepr) == ("BINARY_OP", "%"):
        purpose, fix = "formatting a number", _HOW_TO_SHOW
    else:
        return None
    return f"{Source(code.co_filename, entry.tb_lineno)}: {purpose} {error._problem}. {fix}"


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _is_scipys(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("scipy.")


def _is_users(frame: FrameType) -> bool:
    return not (is_library(frame.f_code.co_filename) or _is_scipys(frame))


def _public_name(frames: Sequence[FrameType]) -> str:
    """Of the outermost function that SciPy exports, or of the object whose method that is."""
    for frame in frames:
        code, variables = frame.f_code, frame.f_locals
        names = [(frame.f_globals["__name__"], code.co_name)]
        if (owner := variables.get("self")) is not None:
            kind = type(owner)
            names = [(kind.__module__, kind.__name__.removesuffix("_gen"))]
        # A decorator's wrapper closes over the function.
        held = (variables.get(name) for name in code.co_freevars)
        names += [(x.__module__, x.__name__) for x in held if isinstance(x, FunctionType)]
        for module, name in names:
            for package in (".".join(str(module).split(".")[:depth]) for depth in (3, 2)):
                if "._" not in package and name in getattr(sys.modules.get(package), "__all__", ()):
                    return f"{package}.{name}"
    return "SciPy"


def _instead_of(function: str) -> str:
    package, _, name = function.rpartition(".")
    ours = "ferrule.numpy.fft" if package == "scipy.fft" else f"ferrule.{package}"
    with contextlib.suppress(ImportError):
        if package.startswith("scipy.") and hasattr(load(ours), name):
            return f"Use {ours}.{name}, or wrap your function in ferrule.imperative, which does."
    return (
        "Ferrule has no function of that name. See whether ferrule.imperative takes your function, "
        "or call SciPy's through ferrule.pure_callback, or a ferrule.primitive with a derivative."
    )
