"""How a loop or a call runs outside any trace: replayed in Python if it is short, else compiled."""

from __future__ import annotations

import math
from contextvars import ContextVar

from ferrule.core import hooks
from ferrule.core.array import Array
from ferrule.core.dims import Dim
from ferrule.core.forms import first_of_its_form
from ferrule.core.primitive import Operands, Params, Primitive, result_types
from ferrule.core.program import Equation, Program, Var, cached_on_program, regions
from ferrule.core.source import current_source
from ferrule.transforms.higher_order import HigherOrder
from ferrule.transforms.partial_eval import is_staging

# Replaying about this many equations takes as long as compiling a small loop.
_PYTHON_BUDGET = 2000

jit_disabled: ContextVar[bool] = ContextVar("jit_disabled", default=False)


def runs_as_python() -> bool:
    """Whether loops and branches should call the user's function step by step."""
    return jit_disabled.get() and not is_staging()


def python_budget() -> float:
    """How many equations a loop may replay before it is better compiled."""
    return math.inf if jit_disabled.get() else _PYTHON_BUDGET


@cached_on_program
def work(program: Program) -> float:
    """The number of equations that one run of `program` executes, at most."""
    total: float = 1
    for equation in program.equations:
        total += 1
        if isinstance(equation.primitive, HigherOrder):
            inner = sum(map(work, regions(equation.params)))
            runs = equation.primitive.most_runs(equation.params)
            total += (
                (math.inf if isinstance(runs, Dim) else runs) * inner if inner and runs != 0 else 0
            )
    return total


def run_compiled(program: Program, operands: Operands, backend: str) -> list[Array]:
    return hooks.program_runners[backend](program, operands)


def compile_and_run(primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
    """Run one equation as a compiled program of its own."""
    types = [operand.type for operand in operands]
    inputs, outputs = list(map(Var, types)), list(map(Var, result_types(primitive, types, params)))
    equation = Equation(primitive, inputs, outputs, params, current_source())
    return run_compiled(first_of_its_form(Program(inputs, [equation], outputs)), operands, "cpu")
