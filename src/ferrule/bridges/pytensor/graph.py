"""Tracing a PyTensor graph: each node that the outputs need, in order, by its rule."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort

from ferrule import lax
from ferrule import numpy as xp
from ferrule.bridges.pytensor.performing import is_numeric, performer
from ferrule.bridges.pytensor.rules import class_names, origin, source_of, translate, unsupported
from ferrule.bridges.pytensor.values import Unknown, Value, cast, enclosed, is_known, measured
from ferrule.extend import at_source

Values = dict[Variable, Any]

# A larger array is cheaper to compute inside a loop than to keep as a constant.
_LARGEST_FOLDED = 64
# Their `perform` would compile an inner graph, or has an effect.
_NEVER_FOLDED = {"Scan", "OpFromGraph", "Blockwise", "ScipyWrapperOp", "Print", "MakeSlice"}


class Graph:
    """A function from the values of `inputs` to those of `outputs`.

    Making one raises `NotImplementedError` if an operation has no rule.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._nodes = list(toposort(self.outputs, blockers=self.inputs))
        self._choices = {node for node in self._nodes if "IfElse" in class_names(node.op)}
        self._translations = {n: translate(n) for n in self._nodes if n not in self._choices}
        # For each variable, the nodes that it needs whichever branches are taken, a bit for each.
        self._needs: dict[Variable, int] = {}
        for position, node in enumerate(self._nodes):
            if any("Sparse" in type(v.type).__name__ for v in (*node.inputs, *node.outputs)):
                raise unsupported(node.op, node)
            if node in self._choices:
                first, second = map(self._needed_by, _branches(node))
                needs = self._needed_by(node.inputs[:1]) | (first & second)
            else:
                needs = self._needed_by(node.inputs)
            self._needs.update(dict.fromkeys(node.outputs, needs | 1 << position))

    def __call__(self, *operands: Value) -> list[Value]:
        return self._evaluate(self.outputs, dict(zip(self.inputs, operands, strict=True)))

    def _needed_by(self, variables: Iterable[Variable]) -> int:
        return functools.reduce(operator.or_, (self._needs.get(v, 0) for v in variables), 0)

    def _evaluate(self, wanted: Sequence[Variable], values: Values) -> list[Value]:
        needed = self._needed_by(wanted)
        for position, node in enumerate(self._nodes):
            if not needed >> position & 1 or node.outputs[0] in values:
                continue
            try:
                with at_source(source_of(node)):
                    results = self._apply(node, values)
            except Unknown as unknown:
                unknown.sources = self._inputs_behind(unknown.sources, node, values)
                raise
            except Exception as error:
                if not hasattr(error, "__notes__"):
                    error.add_note(f"In the PyTensor operation {node}.{origin(node)}")
                raise
            for variable, result in zip(node.outputs, results, strict=True):
                values[variable] = cast(result, variable.dtype) if is_numeric(variable) else result
        return [_value_of(variable, values) for variable in wanted]

    def _apply(self, node: Apply, values: Values) -> Sequence[Any]:
        if node in self._choices:
            return self._choose(node, values)
        operands = [_value_of(variable, values) for variable in node.inputs]
        if all(map(_is_small_constant, operands)) and _may_fold(node, operands):
            results = performer(node)(*operands)
            if all(map(_is_small_constant, results)):
                return results
        results = self._translations[node](*operands)
        return results if isinstance(results, (list, tuple)) else [results]

    def _choose(self, node: Apply, values: Values) -> Sequence[Any]:
        """`IfElse`, which computes nothing that only the other branch needs."""
        condition, branches = _value_of(node.inputs[0], values), _branches(node)

        def branch(variables: Sequence[Variable]) -> Callable[[], list[Value]]:
            return lambda: list(map(xp.asarray, self._evaluate(variables, dict(values))))

        if not is_known(condition):
            condition = xp.reshape(condition != 0, ())
            try:
                with enclosed():
                    return lax.cond(condition, *map(branch, branches))
            except Exception:
                # The branches differ in shape, or one cannot be traced for these inputs. Only
                # the one that is taken counts, and any error of its own comes again below.
                pass
        return self._evaluate(branches[0 if measured(condition) else 1], values)

    def _inputs_behind(
        self, sources: Sequence[Value | None], node: Apply, values: Values
    ) -> list[Value | None]:
        """The traced inputs on whose values `sources` depend, which `node` was asking about."""
        variables = {id(value): variable for variable, value in values.items()}
        if all(id(source) in variables for source in sources):
            pending = [variables[id(source)] for source in sources]
        else:
            pending = list(node.inputs)
        seen, found = set(), []
        while pending:
            variable = pending.pop()
            if variable in seen or isinstance(variable, Constant):
                continue
            seen.add(variable)
            if variable in values and is_known(values[variable]):
                continue
            if variable in self._needs:
                pending += variable.owner.inputs
            else:
                found.append(values[variable])
        return found


def _branches(node: Apply) -> tuple[Sequence[Variable], Sequence[Variable]]:
    middle = 1 + len(node.outputs)
    return node.inputs[1:middle], node.inputs[middle:]


def _value_of(variable: Variable, values: Values) -> Value:
    return variable.data if isinstance(variable, Constant) else values[variable]


def _is_small_constant(value: Value) -> bool:
    return is_known(value) and np.size(value) <= _LARGEST_FOLDED


def _may_fold(node: Apply, operands: Sequence[Value]) -> bool:
    names = class_names(node.op)
    if "ScalarOp" in names and any(map(np.ndim, operands)):
        return False  # Inside a `Composite`, arrays stand in for scalars.
    return _NEVER_FOLDED.isdisjoint(names) and all(map(is_numeric, node.outputs))
