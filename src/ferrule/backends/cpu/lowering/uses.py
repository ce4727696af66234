"""How a program's values are used, which decides where fusion stops."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ferrule import control
from ferrule import primitives as prims
from ferrule.backends.cpu.ir.buffers import LEAST_VECTOR_ROW
from ferrule.backends.cpu.lowering.updates import covers_most
from ferrule.backends.overlap import phase_of, stretches
from ferrule.core.dims import nominal, product
from ferrule.core.program import Atom, Equation, Program, Var
from ferrule.transforms.carries import passed_on
from ferrule.transforms.higher_order import wiring_of

_VIEWS = (prims.reshape_p, prims.transpose_p, prims.gather_p)
_LONG_SUM = 32


class Uses:
    def __init__(self, program: Program) -> None:
        # None stands for the program's outputs.
        self.consumers: dict[Atom, list[Equation | None]] = defaultdict(list)
        self._position = {equation: n for n, equation in enumerate(program.equations)}
        self._overwritten: dict[Atom, int] = {}  # with the position of the first update
        for equation, position in self._position.items():
            for atom in dict.fromkeys(equation.inputs):
                self.consumers[atom].append(equation)
            if _works_in_place(equation):
                self._overwritten.setdefault(equation.inputs[0], position)
            elif wiring_of(equation):
                for _, x in passed_on(equation, with_updates=True):
                    self._overwritten.setdefault(x, position)
        for atom in program.outputs:
            self.consumers[atom].append(None)
        # What is computed while a message is under way, and so cannot be left to its readers.
        self.overlapped = {var for stretch in stretches(program) for var in stretch.results}
        self._shared: set[Var] = set()
        self._root: dict[Var, Var | Equation] = {}
        # For a value that only goes into the new contents of one window, the array that has it.
        self._destination: dict[Var, Atom | None] = {}
        self._last_read: dict[Var, float] = {}
        for equation in reversed(program.equations):
            for var in equation.outputs:
                self._find_root(var)
                self._last_read[var] = max(map(self._read_at, self.consumers[var]), default=0)
                arrays = {self._updated_with(var, use) for use in self.consumers[var]}
                self._destination[var] = arrays.pop() if len(arrays) == 1 else None
        for var in program.inputs:
            self._find_root(var)

    def _find_root(self, var: Var) -> None:
        """Uses that meet again in one elementwise formula read the same element, only once."""
        roots = {self._formula(use, var) if use else None for use in self.consumers[var]}
        root = roots.pop() if len(roots) == 1 else None
        self._root[var] = root or var
        if root is None and len(self.consumers[var]) > 1:
            self._shared.add(var)

    def _read_at(self, use: Equation | None) -> float:
        """The position by which `use` has read its operands. Only a long sum is never put off."""
        if use and use.primitive in (prims.dot_general_p, prims.reduce_sum_p):
            terms, sums = (nominal(x.type.size) for x in (use.inputs[0], use.outputs[0]))
            return self._position[use] if terms >= _LONG_SUM * sums else math.inf
        if use and (isinstance(use.primitive, prims.Elementwise) or use.primitive in _VIEWS):
            return self._last_read[use.outputs[0]]
        return math.inf

    def _updated_with(self, var: Var, use: Equation | None) -> Atom | None:
        if use and use.primitive is prims.update_slice_p and _works_in_place(use):
            return use.inputs[0] if var is use.inputs[1] and var.type.size != 1 else None
        if use and (isinstance(use.primitive, prims.Elementwise) or use.primitive in _VIEWS):
            return self._destination[use.outputs[0]]
        return None

    def _formula(self, use: Equation, var: Var) -> Var | Equation | None:
        """What reads each element of `var` once through `use`: a formula, or a scan's steps."""
        if (
            isinstance(use.primitive, prims.Elementwise)
            and use.outputs[0].type.shape == var.type.shape
        ):
            return self._root[use.outputs[0]]
        if (
            use.primitive is control.scan_p
            and nominal(product(var.type.shape[1:])) >= LEAST_VECTOR_ROW
        ):
            fixed = use.params["num_consts"] + use.params["num_carry"]
            return None if var in use.inputs[:fixed] else use
        return None

    def is_shared(self, var: Var) -> bool:
        """Whether its elements would be computed more than once, were it not stored."""
        return var in self._shared

    def must_read_now(self, equation: Equation) -> bool:
        """Whether it reads a little of an array that is to be updated in place.

        Reading later would keep the old array alive, and force a copy of all of it. An update
        sees to that itself, for what it reads of its own array.
        """
        if equation.primitive not in (prims.slice_p, prims.gather_p):
            return False
        (whole, *places), (part,) = equation.inputs, equation.outputs
        if whole not in self._overwritten or whole is self._destination[part]:
            return False
        if self._last_read[part] < self._overwritten[whole]:
            return False
        # A slice with traced ends has the capacity of its axis, and mostly holds little.
        is_replaced = any(
            use and use.primitive is prims.scatter_p and list(use.inputs[2:]) == places
            for use in self.consumers[whole]
        )
        return is_replaced or 2 * nominal(part.type.size) <= nominal(whole.type.size)


def updates_last(equations: Sequence[Equation]) -> Iterator[Equation]:
    """Each update in place waits until it is needed, so that reads of the old array come first."""
    delayed: dict[Atom, Equation] = {}
    for equation in equations:
        if _works_in_place(equation):
            delayed[equation.outputs[0]] = equation
            continue
        if phase_of(equation):
            yield from delayed.values()
            delayed.clear()
        chain = [equation]
        while chain:
            if needed := next((x for x in chain[-1].inputs if x in delayed), None):
                chain.append(delayed.pop(needed))
            else:
                yield chain.pop()
    yield from delayed.values()


def _works_in_place(equation: Equation) -> bool:
    if equation.primitive is prims.update_slice_p:
        whole, window = (atom.type.shape for atom in equation.inputs[:2])
        return not covers_most(whole, window, equation.params["strides"], len(equation.inputs) > 2)
    return equation.primitive is prims.scatter_p
