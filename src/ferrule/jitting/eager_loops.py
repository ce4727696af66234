"""Loops outside `jit`, which are traced once if nothing but their arguments can change the trace.

That is so if the functions use only Ferrule, numbers and other such functions. Closures that are
made anew for each call are then equal, by their code and by the values that it names. Any other
body is traced at each call, since it may print, or draw from NumPy's generator.
"""

from __future__ import annotations

import builtins
import dis
import functools
import sys
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ferrule.arguments import flatten_arrays, unflatten
from ferrule.control import jit_disabled, loops
from ferrule.core.array import Array, HostArray, as_array, strong
from ferrule.core.evaluate import replay
from ferrule.core.program import Program
from ferrule.core.source import Source, current_source
from ferrule.core.trace import EAGER, active_trace
from ferrule.jitting.function import trace_settings
from ferrule.jitting.keys import exactly, static_parts, structure_key
from ferrule.transforms.residuals import Cost, cost_of_program
from ferrule.transforms.stage import stage
from ferrule.tree_util import PyTreeDef, tree_flatten

P = ParamSpec("P")
R = TypeVar("R")

_LARGEST_ARRAY = 4096  # bytes, of one that a function closes over
_MOST_FUNCTIONS = 32
_PLAIN = (int, float, complex, bool, str, type(None))
_PURE_BUILTINS = (
    *(abs, all, any, bool, complex, dict, divmod, enumerate, float, int, isinstance, len, list),
    *(max, min, pow, range, reversed, round, slice, sum, tuple, zip),
)
_IMPURE_OPERATIONS = {"STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME", "LOAD_NAME"}
# The parts of Ferrule that touch files or settings.
_IMPURE_NAMES = {"load", "save", "savez", "config", "foreign", "set_printoptions"}


class _Unknown(Exception):
    """A value may change, or have an effect, in a way that its key would not show."""


@functools.lru_cache(maxsize=256)
def _globals_of(code: CodeType) -> tuple[str, ...] | None:
    """None if the code may write to anything outside itself, or read a file."""
    instructions: list[dis.Instruction] = []
    codes = [code]
    for each in codes:
        instructions += dis.get_instructions(each)
        codes += (inner for inner in each.co_consts if isinstance(inner, CodeType))
    for here in instructions:
        is_nonlocal = here.opname == "STORE_DEREF" and here.argval in code.co_freevars
        if is_nonlocal or here.opname in _IMPURE_OPERATIONS or here.argval in _IMPURE_NAMES:
            return None
    return tuple(dict.fromkeys(x.argval for x in instructions if x.opname == "LOAD_GLOBAL"))


def _key(value: object, seen: list[object]) -> Hashable:
    if type(value) in _PLAIN or isinstance(value, (np.number, np.bool_, np.dtype)):
        return exactly(value)
    if type(value) is HostArray and value.values.nbytes <= _LARGEST_ARRAY:
        return value.weak, exactly(value)
    if type(value) is tuple:
        return tuple, *(_key(item, seen) for item in value)
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    if isinstance(name, str) and name.partition(".")[0] in ("ferrule", "math", "builtins"):
        own = getattr(value, "__name__", "")
        if not _IMPURE_NAMES.isdisjoint([*name.split("."), own]):
            raise _Unknown
        is_named = isinstance(value, ModuleType) or getattr(sys.modules[name], own, None) is value
        if is_named and (name != "builtins" or value in _PURE_BUILTINS):
            return value
    if type(value) is not FunctionType or vars(value) or value.__kwdefaults__:
        raise _Unknown
    if value in seen:
        return seen.index(value)
    seen.append(value)
    if (names := _globals_of(value.__code__)) is None or len(seen) > _MOST_FUNCTIONS:
        raise _Unknown
    try:
        parts = [value.__globals__.get(name, getattr(builtins, name, ...)) for name in names]
        parts += (cell.cell_contents for cell in value.__closure__ or ())
    except ValueError:  # a variable has no value yet
        raise _Unknown from None
    return value.__code__, value.__code__.co_filename, _key((value.__defaults__, *parts), seen)


@functools.lru_cache(maxsize=64)
def _traces(key: Hashable, source: Source) -> list[tuple[Program, PyTreeDef] | None]:
    return []


def _is_an_operand(leaf: object) -> bool:
    """An integer may be a bound or a length, and so is part of the key."""
    if type(leaf) is HostArray or type(leaf) is np.ndarray:
        return bool(leaf.shape) or leaf.dtype.kind in "fc"
    return isinstance(leaf, (float, complex))


def traced_once(loop: Callable[P, R]) -> Callable[P, R]:
    """`loop`, which from its second call with the same functions replays what it recorded."""

    @functools.wraps(loop)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if active_trace.get() is not EAGER or jit_disabled.get():
            return loop(*args, **kwargs)
        leaves, tree = tree_flatten((args, kwargs))
        places = [n for n, leaf in enumerate(leaves) if _is_an_operand(leaf)]
        try:
            parts = (tuple(x) if type(x) is list else x for x in static_parts(tree))
            static = _key((*parts, *(x for x in leaves if not _is_an_operand(x))), [])
            arrays = [as_array(leaves[n]) for n in places]
        except (_Unknown, TypeError):  # the loop explains what is no array
            static = None
        if static is None:
            return loop(*args, **kwargs)
        types, weak = [x.type for x in arrays], [x.weak for x in arrays]
        key = loop, static, structure_key(tree), trace_settings(), *places, *types, *weak
        traces, out_trees = _traces(key, current_source()), []

        def flat(*operands: Array) -> list[Array]:
            given: Any = dict(zip(places, operands, strict=True))
            own_args, own_kwargs = unflatten(tree, (given.get(*x) for x in enumerate(leaves)))
            results, out_tree = flatten_arrays(loop(*own_args, **own_kwargs), "the result")
            out_trees.append(out_tree)
            return results

        if not traces:  # most loops run once, and their errors should speak of the loop alone
            result = loop(*args, **kwargs)
            traces.append(None)
            return result
        if (trace := traces[0]) is None:
            trace = traces[0] = stage(flat, types, loop.__name__, weak)[0], out_trees[0]
        elif cost_of_program(trace[0]) >= Cost.FOREIGN:
            # Its callbacks are an earlier call's closures, whose variables may have changed since.
            return loop(*args, **kwargs)
        return unflatten(trace[1], replay(trace[0], strong(arrays)))

    return run


fori_loop, while_loop = traced_once(loops.fori_loop), traced_once(loops.while_loop)
scan, map = traced_once(loops.scan), traced_once(loops.map)
