"""Solvers that are differentiated through the equation that they solve, not through their steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import flatten_arrays, require_callable
from ferrule.core.array import Array, strong, with_weak
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Axes, Operands, Tangents
from ferrule.core.program import Program, all_equations
from ferrule.core.source import located
from ferrule.core.types import Linear, is_inexact
from ferrule.lax.residuals import (
    Function,
    Tolerance,
    verified_root,
    verified_solution,
    verified_symmetry,
)
from ferrule.transforms.custom.functions import custom_jvp
from ferrule.transforms.custom.pullback import as_closure, pullback_p
from ferrule.transforms.derivatives import jvp, linear_transpose, linearize
from ferrule.transforms.higher_order import Solver
from ferrule.transforms.inspection import eval_shape
from ferrule.transforms.messages import communicates, in_step_p, tied_zeros
from ferrule.transforms.stage import share_captures, stage, stage_closed
from ferrule.transforms.vmap import vmap
from ferrule.transforms.weak import can_adopt
from ferrule.tree_util import Partial, PyTreeDef, format_structure, tree_leaves, tree_map

T = TypeVar("T")

_DEFAULT_RTOL = 0.01


def promoted_by(function: Callable[[Any], Any], tree: object, what: str, weak_only: bool) -> Any:
    """`tree` as strong floats, promoted to the dtypes of `function(tree)`.

    With `weak_only`, only Python numbers and integers are promoted. `_record` reports any mismatch
    that remains.
    """
    leaves, structure = flatten_arrays(tree, what)
    loose = [x.weak or not is_inexact(x.dtype) or not weak_only for x in leaves]
    leaves = [x if is_inexact(x.dtype) else with_weak(x.astype(float), True) for x in leaves]
    if any(loose):
        results = tree_leaves(eval_shape(function, structure.unflatten(leaves)))
        for i, (x, result) in enumerate(zip(leaves, results, strict=False)):
            if loose[i] and can_adopt(x.dtype, result.dtype):
                leaves[i] = x.astype(
                    result.dtype if x.weak else np.result_type(x.dtype, result.dtype)
                )
    return structure.unflatten(strong(leaves))


def _record(
    name: str, function: Callable[..., Any], args: Sequence[object], has_aux: bool = False
) -> tuple[Program, list[Array], PyTreeDef]:
    """`function`, which gives a tree like its last argument, as a program and its captures."""
    leaves, in_tree = flatten_arrays(tuple(args), f"the arguments of {name}")
    out_trees = []

    def describe(value: object) -> str:
        arrays, tree = flatten_arrays(value, f"the result of {name}")
        return f"{format_structure(tree)} of {', '.join(str(x.type) for x in arrays)}"

    def flat(*inputs: Array) -> list[Array]:
        result = function(*in_tree.unflatten(inputs))
        if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(located(f"with has_aux, {name} must return (solution, aux)."))
        found, wanted = describe(result[0] if has_aux else result), describe(args[-1])
        if found != wanted:
            raise TypeError(located(f"{name} took {wanted} but gave {found}. Make them the same."))
        arrays, tree = flatten_arrays(result, f"the result of {name}")
        out_trees.append(tree)
        return arrays

    program, captures = stage(flat, [x.type for x in leaves], name)
    return program, captures, out_trees[0]


def _as_tolerance(rtol: float, atol: float, function: Program) -> Tolerance | None:
    """None if the result is not to be checked."""
    for name, value in ("rtol", rtol), ("atol", atol):
        if not isinstance(value, (int, float, np.floating)) or not value >= 0:
            raise ValueError(located(f"{name} cannot be {value}. Give a Python number, from 0 up."))
    # A process that holds only its part of the residual cannot judge the whole.
    if math.inf in (rtol, atol) or communicates(function.effects) or not function.outputs:
        return None
    return Tolerance(float(rtol), float(atol))


# --- Roots

_RootOperands: TypeAlias = tuple[Partial, Partial, Partial, object]


def _closed(
    name: str, function: Callable[..., Any], *args: object, has_aux: bool = False
) -> Partial:
    """`function` as a tree, whose leaves are the traced values that it closes over."""
    return as_closure(*_record(name, function, args, has_aux))


def _has_jvp(program: Program) -> bool:
    """False if it holds a `custom_vjp` or `def_vjp` rule, which may serve only reverse mode."""

    def pushed(*inputs: Array) -> list[Array]:
        captures, x = _captures_and_rest(inputs, program)
        return jvp(_applied(program, captures), [x], [x])[1]

    staged = stage_closed(pushed, program.input_types, "the function of custom_root")
    return all(equation.primitive is not pullback_p for equation in all_equations(staged))


def custom_root(
    f: Callable[[Any], Any],
    initial_guess: object,
    solve: Callable[..., Any],
    tangent_solve: Callable[..., Any],
    has_aux: bool = False,
    *,
    rtol: float = _DEFAULT_RTOL,
    atol: float = 0.0,
) -> Any:
    """`solve(f, initial_guess)`, a root of `f`, with derivatives by whatever `f` closes over.

    `tangent_solve(g, y)` gives the `x` at which the linear function `g` is `y`. A result of either
    raises RuntimeError if its residual is over both `atol` and `rtol` of the equation's terms.
    """
    for function in (f, solve, tangent_solve):
        require_callable("custom_root", function)
    guess = promoted_by(f, initial_guess, "initial_guess", weak_only=True)
    recorded = _record("the function of custom_root", f, [guess])
    tolerance, tree = _as_tolerance(rtol, atol, recorded[0]), recorded[2]
    has_jvp = tolerance is not None and _has_jvp(recorded[0])
    search = _closed("solve", lambda x: solve(f, x), guess, has_aux=has_aux)
    invert = _closed(
        "tangent_solve", lambda x, y: tangent_solve(linearize(f, x)[1], y), guess, guess
    )

    @custom_jvp
    def root(residual: Partial, search: Partial, invert: Partial, guess: object) -> Any:
        result = search(guess)
        if tolerance is None:
            return result
        found = tree_leaves(result[0] if has_aux else result)
        leaves = verified_root(
            lambda x: tree_leaves(residual(x)), found, tree_leaves(guess), tolerance, has_jvp
        )
        x = tree.unflatten(leaves)
        return type(result)([x, result[1]]) if has_aux else x

    @root.defjvp
    def implicit_derivative(
        primals: _RootOperands, tangents: _RootOperands
    ) -> tuple[object, object]:
        result, (residual, _, invert, _) = root(*primals), primals
        x = result[0] if has_aux else result
        _, change = jvp(lambda residual: residual(x), primals[:1], tangents[:1])
        if not has_jvp:
            solution = invert(x, change)
        else:
            programs = [
                _record("matvec", linearize(residual, x)[1], [x]),
                _record("tangent_solve", functools.partial(invert, x), [x]),
            ]
            options = _Options("custom_root's tangent_solve", tolerance, transposes_solve=True)
            solution = _bind_solve(programs, change, options)
        tangent = tree_map(prims.neg, solution)
        return result, type(result)([tangent, None]) if has_aux else tangent

    return root(as_closure(*recorded), search, invert, guess)


# --- Linear solves. The operands are the captures of the three programs, then the right-hand side.
# `solve` may give more results than there are unknowns; those have no derivatives.


class _Options(NamedTuple):
    solver: str  # as errors name it
    tolerance: Tolerance | None
    symmetric: bool = False
    transposes_solve: bool = False  # whether reverse mode may transpose `solve` for an `adjoint`
    batch_rank: int = 0


linear_solve_p = Solver("custom_linear_solve", product="matvec", solution="solve")
linear_solve_p.def_abstract_eval(lambda *types, solve, **others: list(solve.output_types))


@linear_solve_p.def_lowering
def _solve(
    *operands: Array, matvec: Program, solve: Program, adjoint: Program | None, options: _Options
) -> list[Array]:
    (captures, b), results = _captures_and_rest(operands, matvec), replay(solve, operands)
    if options.tolerance is not None:
        product, x = _applied(matvec, captures), results[: len(b)]
        results[: len(b)] = verified_solution(
            options.solver, product, b, x, options.tolerance, options.batch_rank
        )
    return results


def _bind(*operands: object, matvec: Program, solve: Program, **params: object) -> list[Array]:
    """If it sends messages, each process must take the same rules, whatever is constant on it."""
    captures, b = _captures_and_rest(operands, matvec)
    if communicates(matvec.effects | solve.effects):
        b = list(map(in_step_p, b))
    return linear_solve_p(*captures, *b, matvec=matvec, solve=solve, **params)


def _applied(program: Program, captures: Operands) -> Function:
    return lambda x: replay(program, [*captures, *x])


def _transposed(program: Program) -> Program:
    """For a program that is linear in its last operands, and gives arrays like them."""

    def backwards(*inputs: Array) -> list[Array]:
        captures, y = _captures_and_rest(inputs, program)
        return linear_transpose(_applied(program, captures), y)(y)[0]

    return stage_closed(backwards, program.input_types, "a transposed product")


def _captures_and_rest(operands: Sequence[T], matvec: Program) -> tuple[list[T], list[T]]:
    count = len(operands) - len(matvec.outputs)
    return list(operands[:count]), list(operands[count:])


def _without_aux(solve: Program, matvec: Program) -> Program:
    return Program(solve.inputs, solve.equations, solve.outputs[: len(matvec.outputs)])


def _solve_jvp(
    primals: Operands, tangents: Tangents, *, matvec: Program, solve: Program, **others: Any
) -> tuple[list[Array], list[Array | None]]:
    results = _bind(*primals, matvec=matvec, solve=solve, **others)
    (captures, b), (d_captures, d_b) = (
        _captures_and_rest(primals, matvec),
        _captures_and_rest(tangents, matvec),
    )
    change = list(map(prims.instantiate, d_b, b))
    varying = {i: tangent for i, tangent in enumerate(d_captures) if tangent is not None}
    inputs = [*captures, *results[: len(b)]]
    if communicates(matvec.effects):  # another process's captures may vary, and its product sends
        varying[len(captures)] = tied_zeros(b[0], change)
    if varying:

        def product(*varied: Array) -> list[Array]:
            chosen = dict(zip(varying, varied, strict=True))
            return replay(matvec, [chosen.get(i, x) for i, x in enumerate(inputs)])

        _, shift = jvp(product, [inputs[i] for i in varying], list(varying.values()))
        change = list(map(prims.sub, change, shift))
    d_x = _bind(*captures, *change, matvec=matvec, solve=_without_aux(solve, matvec), **others)
    return results, d_x + [None] * (len(results) - len(b))


linear_solve_p.def_jvp(_solve_jvp, symbolic_zeros=True)


@linear_solve_p.def_transpose
def _solve_transpose(
    cotangents: Tangents,
    *operands: Array | Linear,
    matvec: Program,
    solve: Program,
    adjoint: Program | None,
    options: _Options,
) -> list[Array | None]:
    captures, b = _captures_and_rest(operands, matvec)
    if any(isinstance(capture, Linear) for capture in captures):
        raise prims.not_linear("custom_linear_solve")
    if adjoint is None and options.transposes_solve:
        adjoint = _transposed(solve)
    if adjoint is None:
        raise TypeError(
            located("reverse mode needs custom_linear_solve's transpose_solve or symmetric=True.")
        )
    vecmat = _transposed(matvec)
    if options.symmetric:
        adjoint = _if_symmetric(adjoint, matvec, vecmat, options.batch_rank)
    results = _bind(
        *captures,
        *map(prims.instantiate, cotangents, b),
        matvec=vecmat,
        solve=adjoint,
        adjoint=_without_aux(solve, matvec),
        options=options._replace(symmetric=False),
    )
    wanted = [x if isinstance(side, Linear) else None for x, side in zip(results, b, strict=True)]
    return [None] * len(captures) + wanted


def _if_symmetric(solve: Program, matvec: Program, vecmat: Program, batch_rank: int) -> Program:
    """`solve` as the transposed solve, with a check that `matvec` is symmetric enough for that."""

    def verified(*inputs: Array) -> list[Array]:
        captures, b = _captures_and_rest(inputs, matvec)
        forwards, backwards = _applied(matvec, captures), _applied(vecmat, captures)
        return verified_symmetry(forwards, backwards, b, replay(solve, inputs), batch_rank)

    if communicates(matvec.effects):
        return solve
    return stage_closed(verified, solve.input_types, "a transposed solve")


@linear_solve_p.def_batching
def _solve_batch(
    operands: Operands,
    axes: Axes,
    *,
    matvec: Program,
    solve: Program,
    adjoint: Program | None,
    options: _Options,
) -> tuple[list[Array], list[int]]:
    size = prims.batch_size(operands, axes)
    captures, b = _captures_and_rest(operands, matvec)
    in_axes, b_axes = _captures_and_rest(axes, matvec)
    inputs = captures + [prims.batch_at(x, axis, size) for x, axis in zip(b, b_axes, strict=True)]

    def batched(program: Program) -> Program:
        function = vmap(lambda *xs: replay(program, xs), (*in_axes, *[0] * len(b)))
        return stage_closed(function, [x.type for x in inputs], "a solve")

    matvec, solve, adjoint = batched(matvec), batched(solve), adjoint and batched(adjoint)
    options = options._replace(batch_rank=options.batch_rank + 1)
    results = _bind(*inputs, matvec=matvec, solve=solve, adjoint=adjoint, options=options)
    return results, [0] * len(results)


def custom_linear_solve(
    matvec: Callable[[Any], Any],
    b: object,
    solve: Callable[..., Any],
    transpose_solve: Callable[..., Any] | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
    *,
    rtol: float = _DEFAULT_RTOL,
    atol: float = 0.0,
) -> Any:
    """`solve(matvec, b)`, the `x` at which the linear `matvec` is `b`; derivatives solve again.

    Reverse mode calls `transpose_solve` with the transpose of `matvec`; if `symmetric`, `solve`.
    Any solve raises RuntimeError if it leaves a residual over both `atol` and `rtol` of its side.
    """
    for function in (matvec, solve, transpose_solve or solve):
        require_callable("custom_linear_solve", function)
    b = promoted_by(matvec, b, "b", weak_only=True)

    def vecmat(y: object) -> Any:
        return matvec(y) if symmetric else linear_transpose(matvec, y)(y)[0]

    recorded = [
        _record("matvec", matvec, [b]),
        _record("solve", functools.partial(solve, matvec), [b], has_aux),
    ]
    if transpose_solve is not None:
        backwards = functools.partial(transpose_solve, vecmat)
        recorded.append(_record("transpose_solve", backwards, [b], has_aux))
    elif symmetric:
        recorded.append(recorded[1])
    tolerance = _as_tolerance(rtol, atol, recorded[0][0])
    return _bind_solve(
        recorded, b, _Options("a solver of custom_linear_solve", tolerance, symmetric)
    )


def _bind_solve(
    recorded: Sequence[tuple[Program, list[Array], PyTreeDef]], b: object, options: _Options
) -> Any:
    """`recorded` has the product, the solve, and perhaps the transposed solve."""
    (matvec, solve, *rest), captures = share_captures([each[:2] for each in recorded])
    adjoint = _without_aux(rest[0], matvec) if rest else None
    operands = strong([*captures, *tree_leaves(b)])
    results = _bind(*operands, matvec=matvec, solve=solve, adjoint=adjoint, options=options)
    return recorded[1][2].unflatten(results)
