"""All that this package takes from JAX's private modules.

Each function may raise on a release of JAX that has changed. Its callers then leave the program
to XLA, and give the reason.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn

import jax
from jax.extend import core, source_info_util
from jax.interpreters import mlir

from ferrule.bridges.jaxprs.values import Aval, UntranslatableError

_CALLBACK_MODULES = {
    "pure_callback": "callback",
    "io_callback": "callback",
    "debug_callback": "debugging",
    "debug_print": "debugging",
}
CALLBACKS = frozenset(_CALLBACK_MODULES)
# These only copy tokens between calling a rule and returning its results.
_PASSING_ON = ("delegate_lowering", "random_bits_lowering")


def _name(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"jax._src.{module}"), name)
    except (ImportError, AttributeError):
        raise UntranslatableError(
            f"Ferrule needs jax._src.{module}.{name}, which JAX {jax.__version__} does not have"
        ) from None


@functools.cache
def is_jaxs_own(primitive: core.Primitive) -> bool:
    """A library may give its primitive the name of one of JAX's."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src")]
    likely = [m for m in modules if vars(m).get(f"{primitive.name}_p") is primitive]
    return bool(likely) or any(x is primitive for m in modules for x in vars(m).values())


def callback_impl(name: str) -> Callable[..., Sequence[object]]:
    """What JAX runs for one of the `CALLBACKS`, given the equation's operands and parameters."""
    return _name(_CALLBACK_MODULES[name], f"{name}_impl")


def scan_counts(num_operands: int, params: dict[str, Any]) -> tuple[int, int]:
    """How many constants and carries a `scan` has."""
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].update(range(num_operands)).unpack()
    return len(list(consts)), len(list(carry))


# --- Catching programs as JAX lowers them


def intercept_nested_jits(lower: Callable[..., Sequence[mlir.ir.Value] | None]) -> None:
    """Offer each `jit` inside a program to `lower`, which gives None to decline."""
    rules, jit_p = _name("interpreters.mlir", "_lowerings"), _name("pjit", "jit_p")
    usual = rules[jit_p].rule

    def rule(context: mlir.LoweringRuleContext, *operands: object, **params: Any) -> object:
        results = lower(context, operands, params["name"], params["jaxpr"])
        return usual(context, *operands, **params) if results is None else results

    rules[jit_p] = dataclasses.replace(rules[jit_p], rule=rule)


def intercept_modules(offer: Callable[..., object]) -> None:
    """Call `offer(lower, name, jaxpr, platforms, axis_context, parameters)` for each whole `jit`.

    It gives `lower(another jaxpr)`, or None to decline.
    """
    usual = _name("interpreters.mlir", "lower_jaxpr_to_module")

    @functools.wraps(usual)
    def lower(name: str, jaxpr: core.ClosedJaxpr, *args: object, **options: object) -> object:
        where = map(options.get, ("platforms", "axis_context", "lowering_parameters"))
        lowered = offer(lambda other: usual(name, other, *args, **options), name, jaxpr, *where)
        return usual(name, jaxpr, *args, **options) if lowered is None else lowered

    vars(sys.modules["jax._src.interpreters.mlir"])["lower_jaxpr_to_module"] = lower


# --- Lowering rules that are written in JAX


class _TracedError(Exception):
    """Stops a rule of `mlir.lower_fun` between tracing its function and writing MLIR."""


class _Tripwire:
    """Stands for the module being written, which such a rule first touches once it has traced."""

    platforms = ("cpu",)

    def replace(self, **changes: object) -> NoReturn:
        raise _TracedError


def expansion(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """The jaxpr to which the equation lowers on a CPU, unless its rules write MLIR themselves."""
    on_cpu = _name("interpreters.mlir", "_platform_specific_lowerings")["cpu"]
    entries = [
        t.get(equation.primitive) for t in (on_cpu, _name("interpreters.mlir", "_lowerings"))
    ]
    inputs, outputs = ([x.aval for x in side] for side in (equation.invars, equation.outvars))
    with equation.ctx.manager:
        found = (_traced(e.rule, inputs, outputs, equation.params) for e in entries if e)
        return next((jaxpr for jaxpr in found if jaxpr is not None), None)


def ready_to_lower(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """`jaxpr` as a lowering rule would get it: with no high-level primitives, and no references."""
    rule = mlir.lower_fun(core.jaxpr_as_fun(jaxpr), multiple_results=True)
    if (lowered := _traced(rule, jaxpr.in_avals, jaxpr.out_avals, {})) is None:
        raise UntranslatableError(f"Ferrule cannot read mlir.lower_fun in JAX {jax.__version__}")
    return lowered


def _traced(
    rule: Callable[..., object], inputs: Sequence[Aval], outputs: Sequence[Aval], params: dict
) -> core.ClosedJaxpr | None:
    """The jaxpr that `rule` would lower, if it only hands its operands to `mlir.lower_fun`."""
    known = {
        "module_context": _Tripwire(),
        "name_stack": source_info_util.new_name_stack(),
        "avals_in": inputs,
        "avals_out": outputs,
        "tokens_in": mlir.TokenSet(),
        "platforms": _Tripwire.platforms,
    }
    fields = dataclasses.fields(mlir.LoweringRuleContext)
    blanks = {field.name: None for field in fields if field.default is dataclasses.MISSING}
    operands = tuple(object() for _ in inputs)
    try:
        rule(mlir.LoweringRuleContext(**blanks | known), *operands, **params)
    except _TracedError as stop:
        _, *callers, frame, _ = (frame for frame, _ in traceback.walk_tb(stop.__traceback__))
        found = frame.f_locals
        if found.get("args") == operands and all(map(_returns_what_it_calls, callers)):
            jaxpr = found["jaxpr"]
            if isinstance(jaxpr, core.ClosedJaxpr):
                return jaxpr
            return core.ClosedJaxpr(jaxpr, found["consts_for_constvars"])
    except Exception:  # it wants real operands, and so writes MLIR
        pass
    return None


def _returns_what_it_calls(frame: FrameType) -> bool:
    later = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return frame.f_code.co_name in _PASSING_ON or next(later).opname == "RETURN_VALUE"


def line_of(equation: core.JaxprEqn) -> tuple[str, int]:
    """The file and the line outside JAX that made `equation`; the line 0 if that is not known."""
    try:
        frames = importlib.import_module("jax._src.source_info_util")
        frame = frames.user_frame(equation.source_info.traceback)
        return frame.file_name, frame.start_line
    except (ImportError, AttributeError, TypeError):
        return "", 0
