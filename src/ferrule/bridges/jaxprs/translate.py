"""Replaying a jaxpr on Ferrule's arrays, under whichever of Ferrule's traces is current.

An equation has a rule in a table, or is a callback, or is expanded as JAX would expand it to lower
it. That covers libraries' own primitives. Anything else raises `UntranslatableError`.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar

from jax.extend import core, source_info_util

from ferrule import Array, eval_program
from ferrule.bridges.jax_primitive import call_p
from ferrule.bridges.jaxprs import arrays, control, elementwise, linalg, private
from ferrule.bridges.jaxprs.callbacks import callback
from ferrule.bridges.jaxprs.values import (
    Aval,
    UntranslatableError,
    constant,
    is_key,
    packed,
    type_of,
    unpacked,
)
from ferrule.extend import Source, at_source, current_source
from ferrule.extend.embedding import is_library

RULES = elementwise.RULES | arrays.RULES | linalg.RULES | control.RULES
# These change no value on one CPU. Any other parameter that a rule does not know is an error.
_HINTS = frozenset(
    {"accuracy", "indices_are_sorted", "out_sharding", "precision", "sharding", "weak_type"}
)
# Whether operations get the lines at which JAX met them, which takes time to find.
_keeps_lines: ContextVar[bool] = ContextVar("keeps_lines", default=False)


class Translation:
    """A jaxpr, as a function from Ferrule's arrays to a list of them."""

    def __init__(self, jaxpr: core.Jaxpr | core.ClosedJaxpr) -> None:
        is_closed = isinstance(jaxpr, core.ClosedJaxpr)
        self._jaxpr = jaxpr.jaxpr if is_closed else jaxpr
        self._consts = jaxpr.consts if is_closed else []
        self.in_avals = [var.aval for var in self._jaxpr.invars]
        self.out_avals = [atom.aval for atom in self._jaxpr.outvars]
        self._source = current_source()

    def __call__(self, *operands: Array) -> list[Array]:
        jaxpr = self._jaxpr
        values = dict(zip(jaxpr.invars, operands, strict=True))

        def read(atom: core.Var | core.Literal) -> Array:
            return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

        run = _at_its_line if _keeps_lines.get() else _checked
        # With no source set, each operation would search the stack for its line.
        with at_source(self._source), elementwise.remembering_masks():
            for var, value in zip(jaxpr.constvars, self._consts, strict=True):
                values[var] = constant(value, var.aval)
            for equation in jaxpr.eqns:
                results = run(equation, list(map(read, equation.invars)))
                values.update(zip(equation.outvars, results, strict=True))
            return list(map(read, jaxpr.outvars))


def with_lines(translation: Translation, operands: Sequence[Array]) -> list[Array]:
    """Its results, by operations that `explain` and `find_by_value` can trace to the JAX code."""
    token = _keeps_lines.set(True)
    try:
        return translation(*operands)
    finally:
        _keeps_lines.reset(token)


def _at_its_line(equation: core.JaxprEqn, operands: list[Array]) -> Sequence[Array]:
    source, (file, line) = current_source(), private.line_of(equation)
    with at_source(source if is_library(file) or not line else Source(file, line, source.scopes)):
        return _checked(equation, operands)


class _EquationError(UntranslatableError):
    """Already names its equation, so the loops and calls around that need not."""


def _checked(equation: core.JaxprEqn, operands: list[Array]) -> Sequence[Array]:
    try:
        expected = [type_of(var.aval) for var in equation.outvars]
        results = _results(equation, operands)
        results = [results] if isinstance(results, Array) else results
        if (found := [x.type for x in results]) != expected:
            raise UntranslatableError(f"Ferrule's rule gives {found}, and JAX's {expected}")
    except _EquationError:
        raise
    except Exception as error:
        line = source_info_util.summarize(equation.source_info)
        where = f"{equation.primitive.name} at {line}" if line else equation.primitive.name
        raise _EquationError(f"{where}: {describe(error)}") from error
    return results


def describe(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    return text if isinstance(error, UntranslatableError) else f"{type(error).__name__}: {text}"


def _results(equation: core.JaxprEqn, operands: list[Array]) -> Array | Sequence[Array]:
    name = equation.primitive.name
    if name in RULES and private.is_jaxs_own(equation.primitive):
        params = {key: _param(value) for key, value in equation.params.items() if key not in _HINTS}
        if params.get("fill_value") is not None and is_key(equation.outvars[0].aval):
            params["fill_value"] = int(equation.params["fill_value"]) * (2**32 + 1)  # in each word
        return RULES[name](*operands, **params)
    if name in private.CALLBACKS and private.is_jaxs_own(equation.primitive):
        return callback(equation, operands)
    if equation.primitive is call_p:  # that of `to_jax`, which already holds one of our programs
        return eval_program(equation.params["piece"].program, *operands)
    if (jaxpr := private.expansion(equation)) is None:
        raise UntranslatableError("Ferrule has no rule for it, and its lowering is not in JAX")
    expanded = Translation(jaxpr)
    inputs, outputs = ([x.aval for x in side] for side in (equation.invars, equation.outvars))
    results = expanded(*map(_retyped, operands, inputs, expanded.in_avals))
    return list(map(_retyped, results, expanded.out_avals, outputs))


def _param(value: object) -> object:
    if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
        return Translation(value)
    if type(value) is tuple and value and isinstance(value[0], core.ClosedJaxpr):
        return list(map(Translation, value))
    return value


def _retyped(x: Array, old: Aval, new: Aval) -> Array:
    """A lowering may see the words of a key in its place."""
    return x if is_key(old) == is_key(new) else packed(x) if is_key(new) else unpacked(x)
