"""`accelerate` and `accelerated`: swapping a jaxpr for one custom call, as JAX lowers it.

By then JAX has differentiated and batched it, with every library's own rules. `accelerate(f)` is a
real `jax.jit` around a second one with a marked name, which every transformation keeps.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core
from jax.interpreters import mlir

from ferrule import Array
from ferrule.bridges.jax_primitive import lower_as_custom_call
from ferrule.bridges.jaxprs import control, private
from ferrule.bridges.jaxprs.report import TINY, Report
from ferrule.bridges.jaxprs.translate import Translation, describe
from ferrule.bridges.jaxprs.values import UntranslatableError, is_key, packed, stored_type, unpacked
from ferrule.extend import current_source, function_name
from ferrule.extend.embedding import Piece, treat_as_library

treat_as_library(jax)

T = TypeVar("T")

_MARKED = re.compile(r"(.*)\.ferrule\d+", re.DOTALL)
# Work is counted in elements. Below this much, XLA is done in a few microseconds.
_LEAST_WORK = 10_000
_WORK_OF_AN_EQUATION = 100
_STEPS_OF_A_WHILE = 100

_numbers = itertools.count()
# JAX finds a trace by its function, so one function gets one wrapper for as long as it lives.
_wrappers: dict[tuple[int, str], Callable[..., object]] = {}
_warned: set[str] = set()
_reports: list[Report] = []
_lock = threading.Lock()


def accelerate(f: Callable[..., object], **options: Any) -> Callable[..., Any]:
    jax.jit(f, **options)  # to refuse what JAX refuses, in its words
    static = {name: value for name, value in options.items() if name.startswith("static_")}
    if not type(f).__weakrefoffset__:
        f = functools.wraps(f, updated=())(functools.partial(f))
    key = id(f), repr(static)
    if key not in _wrappers:
        _wrappers[key] = _wrapper(f, static)
        weakref.finalize(f, _wrappers.pop, key, None)
    jitted: Any = jax.jit(_wrappers[key], **options)
    jitted.__wrapped__ = f  # which also keeps it alive
    return jitted


def _wrapper(f: Callable[..., object], static: dict[str, Any]) -> Callable[..., object]:
    name, weak = function_name(f), _Weak(f)

    def marked(*args: object, **kwargs: object) -> object:
        return weak(*args, **kwargs)

    def outer(*args: object, **kwargs: object) -> object:
        if (reason := _intercept_nested_jits()) is not None:
            _record(marked.__name__, reason)
        return inner(*args, **kwargs)

    for function in (marked, outer):
        vars(functools.update_wrapper(function, f, updated=()))["__wrapped__"] = weak
    marked.__name__, outer.__name__ = f"{name}.ferrule{next(_numbers)}", name
    inner = jax.jit(marked, **static)
    return outer


class _Weak:
    """Stands for a function, and keeps it alive only in a pickle."""

    def __init__(self, f: Callable[..., object]) -> None:
        self._reference = weakref.ref(f)

    @property
    def __wrapped__(self) -> Any:
        return self._reference()

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial, (self.__wrapped__,)


@contextlib.contextmanager
def accelerated() -> Iterator[Report]:
    report, switch = Report(), _intercept_modules()
    if isinstance(switch, str):
        report.note("every function", switch)
        yield report
        return
    with _lock:
        _reports.append(report)
        switch.set_global(True)
    try:
        yield report
    finally:
        with _lock:
            _reports.remove(report)
            switch.set_global(bool(_reports))


@functools.cache
def _intercept_nested_jits() -> str | None:
    """Gives the reason if it cannot."""
    try:
        private.intercept_nested_jits(_lower_if_marked)
    except Exception as error:
        return describe(error)
    return None


@functools.cache
def _intercept_modules() -> Any:
    """A setting that keeps JAX's caches apart, inside and outside `accelerated`; or a reason."""
    try:
        switch = jax.make_user_context(False)
        switch.set_global(False)
        private.intercept_modules(_lower_module)
    except Exception as error:
        return describe(error)
    return switch


def _record(name: str, reason: str | None) -> None:
    marked = _MARKED.fullmatch(name)
    for report in list(_reports):
        report.note(marked[1] if marked else name, reason)
    if marked and reason is not None and name not in _warned:
        _warned.add(name)
        message, line = f"accelerate left {marked[1]} to XLA: {reason}", current_source()
        warnings.warn_explicit(message, UserWarning, line.file, line.line)


# --- Compiling


def _lowered(
    lower: Callable[[Piece], T],
    name: str,
    jaxpr: core.ClosedJaxpr,
    platforms: Sequence[str],
    axes: mlir.AxisContext,
    parameters: mlir.LoweringParameters,
) -> T | None:
    """What `lower` makes of the compiled `jaxpr`; or None, for any reason at all."""
    try:
        if tuple(platforms) != ("cpu",):
            raise UntranslatableError(f"it runs on {' and '.join(platforms)}")
        if getattr(axes, "num_devices", None) != 1:
            raise UntranslatableError("it is sharded over devices")
        if parameters.for_export:
            raise UntranslatableError("it is exported, and Ferrule compiles for this process")
        types = list(map(stored_type, jaxpr.in_avals))
        piece = Piece.trace(name, _on_stored(Translation(jaxpr)), types)
        lowered = lower(piece)
    except Exception as error:
        _record(name, describe(error))
        return None
    _record(name, None)
    return lowered


def _on_stored(function: Translation) -> Callable[..., list[Array]]:
    """`function` on arrays as XLA holds them."""

    def stored(*operands: Array) -> list[Array]:
        inputs = zip(operands, function.in_avals, strict=True)
        results = function(*(packed(x) if is_key(aval) else x for x, aval in inputs))
        outputs = zip(results, function.out_avals, strict=True)
        return [unpacked(x) if is_key(aval) else x for x, aval in outputs]

    return stored


def _lower_if_marked(
    context: mlir.LoweringRuleContext,
    operands: Sequence[mlir.ir.Value],
    name: str,
    jaxpr: core.ClosedJaxpr,
) -> Sequence[mlir.ir.Value] | None:
    if not _MARKED.fullmatch(name):
        return None
    module = context.module_context
    where = context.platforms or module.platforms, module.axis_context, module.lowering_parameters
    return _lowered(lambda p: _lower(context, *operands, jaxpr=jaxpr, piece=p), name, jaxpr, *where)


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    jaxpr: core.ClosedJaxpr,
    piece: Piece,
) -> Sequence[mlir.ir.Value]:
    return lower_as_custom_call(context, operands, piece, has_side_effect=bool(jaxpr.effects))


# --- Every jit

_compiled_p = core.Primitive("ferrule_compiled")
_compiled_p.multiple_results = True
_compiled_p.def_effectful_abstract_eval(lambda *_, jaxpr, piece: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_compiled_p, _lower, cacheable=False)


def _lower_module(
    lower: Callable[[core.ClosedJaxpr], T], module_name: str, jaxpr: core.ClosedJaxpr, *where: Any
) -> T | None:
    """Has JAX `lower` one call in place of a `jit`'s own jaxpr, or gives None."""
    if not _reports:
        return None
    equations = jaxpr.jaxpr.eqns
    if len(equations) == 1 and _MARKED.fullmatch(str(equations[0].params.get("name"))):
        return None  # that of `accelerate`, which is caught one level down
    name = re.sub(r"^\w+\((.*)\)$", r"\1", module_name)
    count, work = _size(jaxpr.jaxpr)
    if count < 2 or work < _LEAST_WORK:  # XLA runs one operation as well as anything can
        _record(name, TINY)
        return None

    def lower_call(piece: Piece) -> T:
        call = functools.partial(_compiled_p.bind, jaxpr=jaxpr, piece=piece)
        with jax.enable_x64(True):  # so that no type is narrowed
            replacement = jax.make_jaxpr(call)(*jaxpr.in_avals)
        return lower(replacement)

    return _lowered(lower_call, name, jaxpr, *where)


def _size(jaxpr: core.Jaxpr) -> tuple[int, int]:
    """The number of equations, and an estimate of their work. It stops counting at enough."""
    count = work = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        steps = _STEPS_OF_A_WHILE if name == "while" else 1
        steps = equation.params.get("length", 1) if name == "scan" else steps
        if name not in control.CALLS:
            shapes = (getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars))
            sizes = [size for size in map(math.prod, shapes) if isinstance(size, int)]
            count, work = count + 1, work + _WORK_OF_AN_EQUATION + max(sizes, default=0)
        for inner_count, inner_work in map(_size, core.jaxprs_in_params(equation.params)):
            count += inner_count
            work += inner_work * (steps if isinstance(steps, int) else 1)
        if count >= 2 and work >= _LEAST_WORK:
            break
    return count, work
