"""What a solver needs to take a user's function: that function as data, and a cache keyed by it.

`jit` knows a function by its identity, and a solver is usually given a new `lambda` at each call.
So the function is traced at each call, which is quick, and known by the program that it makes.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ferrule.arguments import FlatFunction, P, R, require_callable
from ferrule.control.cond import cond_p
from ferrule.control.scan import scan_p
from ferrule.control.while_loop import while_p
from ferrule.core.array import Array, strong
from ferrule.core.evaluate import eval_program, replay
from ferrule.core.primitive import Primitive
from ferrule.core.program import (
    Atom,
    Constant,
    Equation,
    Program,
    Var,
    cached_on_program,
    rebuild,
    regions,
)
from ferrule.core.source import current_source
from ferrule.core.types import is_inexact
from ferrule.jitting.function import jit
from ferrule.jitting.keys import exactly
from ferrule.transforms.higher_order import HigherOrder
from ferrule.transforms.inspection import abstract_inputs
from ferrule.transforms.partial_eval import partial_eval
from ferrule.transforms.stage import stage
from ferrule.tree_util import PyTreeDef, register_pytree_node, tree_flatten, tree_leaves

_MOST_REMEMBERED = 64
# Where the constants start among the operands of a branch or a loop.
_FIRST_CONSTS: dict[Primitive, int] = {cond_p: 1, scan_p: 0, while_p: 0}


class Closure:
    """A traced function, as a tree. Its leaves are the numbers and tracers that it closed over."""

    def __init__(self, program: Program, out_tree: PyTreeDef, consts: Sequence[Array]) -> None:
        self.program, self._out_tree, self.consts = program, out_tree, list(consts)

    def __call__(self, *args: object) -> Any:
        results = eval_program(self.program, *self.consts, *tree_leaves(args))
        return self._out_tree.unflatten(results)


register_pytree_node(
    Closure,
    lambda closure: (closure.consts, (closure.program, closure._out_tree)),
    lambda static, consts: Closure(static[0], static[1], consts),
)


def close_over(function: Callable[..., Any], *like: object, name: str = "a function") -> Closure:
    """Trace `function` for arguments of the types of `like`. Errors call it `name`.

    Functions that differ only in the floating-point values that they hold give equal structures.
    """
    require_callable("close_over", function)
    flat = FlatFunction(function, like, {})
    flat.name = name
    types, weak = abstract_inputs(flat)
    program, captures = stage(flat, types, name, weak, lambda _: f"an argument of {name}")
    program, captures = _hoist_markers(program, strong(captures))
    (program,), constants = _hoist_constants([program], is_region=False)
    consts = [*(constant.array for constant in constants), *captures]
    return Closure(_canonical(program), flat.out_tree, strong(consts))


def _hoist_markers(program: Program, captures: list[Array]) -> tuple[Program, list[Array]]:
    """Run now the marker primitives that do not depend on the function's arguments.

    An `nn.parameter` so becomes a leaf, which the solver's derivative rule sees.
    """

    def markers(program: Program) -> set[Primitive]:
        return {p for p in program.effects if isinstance(p, HigherOrder) and p.effect is True}

    if markers(program):
        unknown = [place >= len(captures) for place in range(len(program.inputs))]
        halves = partial_eval(program, unknown, [True] * len(program.outputs))
        if not markers(halves.unknown) and markers(halves.known) == halves.known.effects:
            return halves.unknown, replay(halves.saving(halves.residuals), captures)
    return program, captures


def _hoist_constants(
    programs: Sequence[Program], is_region: bool
) -> tuple[list[Program], list[Constant]]:
    """Make the floating constants of the programs their shared first inputs. Gives both.

    Integers stay, since a sparsity pattern may rest on them. So do the zeros of a loop or a branch,
    by which it may be known to be linear.
    """
    hoisted: dict[Constant, Var] = {}

    def use(atom: Atom) -> Atom:
        if not isinstance(atom, Constant) or not is_inexact(atom.type.dtype):
            return atom
        if is_region and not atom.array.values.any():
            return atom
        return hoisted.setdefault(atom, Var(atom.type))

    def general(e: Equation) -> Equation:
        inputs, params = list(e.inputs), e.params
        if (first := _FIRST_CONSTS.get(e.primitive)) is not None:
            inner = list(regions(params))
            new, constants = _hoist_constants(inner, is_region=True)
            inputs[first:first] = constants
            params = rebuild(params, dict(zip(inner, new, strict=True)).__getitem__)
            if "num_consts" in params:
                params = {**params, "num_consts": params["num_consts"] + len(constants)}
        return Equation(e.primitive, list(map(use, inputs)), e.outputs, params, e.source)

    bodies = [(list(map(general, p.equations)), list(map(use, p.outputs))) for p in programs]
    pairs = zip(programs, bodies, strict=True)
    return [Program([*hoisted.values(), *p.inputs], *body) for p, body in pairs], list(hoisted)


_by_structure: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()


@cached_on_program
def _canonical(program: Program) -> Program:
    """One program for all that have the same equations, written on the same lines."""
    numbers = {var: number for number, var in enumerate(program.inputs)}

    def use(atom: Atom) -> Hashable:
        return numbers[atom] if isinstance(atom, Var) else exactly(atom.array)

    def parameter(value: object) -> Hashable:
        if isinstance(value, Program):
            return _canonical(value)
        return tuple(map(parameter, value)) if type(value) is tuple else exactly(value)

    key: list[Hashable] = [tuple(program.input_types)]
    for e in program.equations:
        key.append((e.primitive, e.source, parameter((*e.params.items(),)), *map(use, e.inputs)))
        numbers |= {var: len(numbers) + n for n, var in enumerate(e.outputs)}
    return _by_structure.setdefault((*key, *map(use, program.outputs)), program)


def jit_solver(solver: Callable[P, R]) -> Callable[P, R]:
    """`jit`, for a function of trees that hold `Closure`s. Its keyword arguments are static.

    Only the latest compilations are kept, since they keep users' programs alive. Each line that
    calls it has its own, so that errors name that line.
    """

    @functools.lru_cache(_MOST_REMEMBERED)
    def compiled(tree: PyTreeDef, source: Hashable, /, **static: Any) -> Callable[..., R]:
        @functools.wraps(solver, assigned=["__name__"])
        def flat(*leaves: Array) -> R:
            args: Any = tree.unflatten(leaves)
            return solver(*args, **static)

        del flat.__wrapped__  # whose signature is another
        return jit(flat)

    @functools.wraps(solver)
    def call(*args: Any, **static: Any) -> R:
        leaves, tree = tree_flatten(args)
        return compiled(tree, current_source(), **static)(*leaves)

    return call
