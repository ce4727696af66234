"""Solvers that are differentiated through the equation that they solve, not through their steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.control.joining import share_captures
from ferrule.core.array import Array, with_weak
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Axes, Operands, Primitive, Tangents
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.types import Linear, is_inexact
from ferrule.transforms.arguments import can_adopt, flatten_arrays, require_callable, strong
from ferrule.transforms.closures import as_closure
from ferrule.transforms.custom import custom_jvp
from ferrule.transforms.derivatives import jvp, linear_transpose, linearize
from ferrule.transforms.inspection import eval_shape
from ferrule.transforms.stage import stage, stage_closed
from ferrule.transforms.vmap import vmap
from ferrule.tree_util import Partial, PyTreeDef, format_structure, tree_leaves, tree_map


def promoted_by(function: Callable[[Any], Any], tree: Any, what: str, weak_only: bool) -> Any:
    """`tree` as strong floats, of the dtypes that `function` makes of it where they may change.

    Python numbers and integers always may. Any misfit that remains is for `_record` to report.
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
    name: str, function: Callable[..., Any], args: Sequence[Any], has_aux: bool = False
) -> tuple[Program, list[Array], PyTreeDef]:
    """`function`, which gives a tree like its last argument, as a program and its captures."""
    leaves, in_tree = flatten_arrays(tuple(args), f"the arguments of {name}")
    out_trees = []

    def describe(value: Any) -> str:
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


# --- Roots


def _closed(name: str, function: Callable[..., Any], *args: Any, has_aux: bool = False) -> Partial:
    """`function` as a tree, whose leaves are the traced values that it closes over."""
    return as_closure(*_record(name, function, args, has_aux))


def custom_root(
    f: Callable[[Any], Any],
    initial_guess: Any,
    solve: Callable[..., Any],
    tangent_solve: Callable[..., Any],
    has_aux: bool = False,
) -> Any:
    """`solve(f, initial_guess)`, a root of `f`, with derivatives by whatever `f` closes over.

    `tangent_solve(g, y)` gives the `x` at which the linear function `g` is `y`. The root is not
    checked: `solve` should give NaN where it fails, or say so in its aux.
    """
    for function in (f, solve, tangent_solve):
        require_callable("custom_root", function)
    guess = promoted_by(f, initial_guess, "initial_guess", weak_only=True)
    residual = _closed("the function of custom_root", f, guess)
    search = _closed("solve", lambda x: solve(f, x), guess, has_aux=has_aux)
    invert = _closed(
        "tangent_solve", lambda x, y: tangent_solve(linearize(f, x)[1], y), guess, guess
    )
    root = custom_jvp(lambda residual, search, invert, guess: search(guess))

    @root.defjvp
    def implicit_derivative(primals: Any, tangents: Any) -> tuple[Any, Any]:
        result = root(*primals)
        x = result[0] if has_aux else result
        _, change = jvp(lambda residual: residual(x), primals[:1], tangents[:1])
        slope = tree_map(ops.neg, primals[2](x, change))
        return result, type(result)([slope, None]) if has_aux else slope

    return root(residual, search, invert, guess)


# --- Linear solves. The operands are the captures of the three programs, then the right-hand side.
# `solve` may give more results than there are unknowns; those have no derivatives.

_solve_p = Primitive("custom_linear_solve", multiple_results=True)
_solve_p.def_abstract_eval(lambda *types, solve, **programs: list(solve.output_types))
_solve_p.def_lowering(lambda *operands, solve, **programs: replay(solve, operands))


def _split(operands: Sequence[Any], matvec: Program) -> tuple[list[Any], list[Any]]:
    count = len(operands) - len(matvec.outputs)
    return list(operands[:count]), list(operands[count:])


def _without_aux(solve: Program, matvec: Program) -> Program:
    return Program(solve.inputs, solve.equations, solve.outputs[: len(matvec.outputs)])


def _solve_jvp(
    primals: Operands, tangents: Tangents, *, matvec: Program, solve: Program, **others: Any
) -> tuple[list[Array], list[Array | None]]:
    results = _solve_p(*primals, matvec=matvec, solve=solve, **others)
    (captures, b), (moves, b_moves) = _split(primals, matvec), _split(tangents, matvec)
    change = list(map(ops.instantiate, b_moves, b))
    if moving := [i for i, move in enumerate(moves) if move is not None]:

        def product(*varied: Array) -> list[Array]:
            chosen = dict(zip(moving, varied, strict=True))
            inputs = [chosen.get(i, capture) for i, capture in enumerate(captures)]
            return replay(matvec, [*inputs, *results[: len(b)]])

        _, shift = jvp(product, [captures[i] for i in moving], [moves[i] for i in moving])
        change = list(map(ops.sub, change, shift))
    slopes = _solve_p(
        *captures, *change, matvec=matvec, solve=_without_aux(solve, matvec), **others
    )
    return results, slopes + [None] * (len(results) - len(b))


_solve_p.def_jvp(_solve_jvp, symbolic_zeros=True)


@_solve_p.def_transpose
def _solve_transpose(
    cotangents: Tangents, *operands: Any, matvec: Program, solve: Program, adjoint: Program | None
) -> list[Array | None]:
    captures, b = _split(operands, matvec)
    if any(isinstance(capture, Linear) for capture in captures):
        raise ops.not_linear("custom_linear_solve")
    if adjoint is None:
        raise TypeError(
            located("reverse mode needs custom_linear_solve's transpose_solve or symmetric=True.")
        )

    def vecmat(*inputs: Array) -> list[Array]:
        fixed, y = _split(inputs, matvec)
        return linear_transpose(lambda x: replay(matvec, [*fixed, *x]), y)(y)[0]

    results = _solve_p(
        *captures,
        *map(ops.instantiate, cotangents, b),
        matvec=stage_closed(vecmat, matvec.input_types, "a transposed product"),
        solve=adjoint,
        adjoint=_without_aux(solve, matvec),
    )
    wanted = [x if isinstance(side, Linear) else None for x, side in zip(results, b, strict=True)]
    return [None] * len(captures) + wanted


@_solve_p.def_batching
def _solve_batch(operands: Operands, axes: Axes, **programs: Any) -> tuple[list[Array], list[int]]:
    size = ops.batch_size(operands, axes)
    (captures, b), (in_axes, b_axes) = (
        _split(each, programs["matvec"]) for each in (operands, axes)
    )
    inputs = captures + [ops.batch_at(x, axis, size) for x, axis in zip(b, b_axes, strict=True)]

    def batched(program: Program) -> Program:
        function = vmap(lambda *xs: replay(program, xs), (*in_axes, *[0] * len(b)))
        return stage_closed(function, [x.type for x in inputs], "a solve")

    results = _solve_p(*inputs, **{name: p and batched(p) for name, p in programs.items()})
    return results, [0] * len(results)


def custom_linear_solve(
    matvec: Callable[[Any], Any],
    b: Any,
    solve: Callable[..., Any],
    transpose_solve: Callable[..., Any] | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """`solve(matvec, b)`, the `x` at which the linear `matvec` is `b`; derivatives solve again.

    Reverse mode calls `transpose_solve` with the transpose of `matvec`; if `symmetric`, `solve`.
    """
    for function in (matvec, solve, transpose_solve or solve):
        require_callable("custom_linear_solve", function)
    b = promoted_by(matvec, b, "b", weak_only=True)

    def vecmat(y: Any) -> Any:
        return matvec(y) if symmetric else linear_transpose(matvec, y)(y)[0]

    recorded = [
        _record("matvec", matvec, [b]),
        _record("solve", functools.partial(solve, matvec), [b], has_aux),
    ]
    if transpose_solve is not None or symmetric:
        backwards = functools.partial(transpose_solve or solve, vecmat)
        recorded.append(_record("transpose_solve", backwards, [b], has_aux))
    (product, forwards, *rest), captures = share_captures([each[:2] for each in recorded])
    adjoint = _without_aux(rest[0], product) if rest else None
    results = _solve_p(
        *strong(captures), *tree_leaves(b), matvec=product, solve=forwards, adjoint=adjoint
    )
    return recorded[1][2].unflatten(results)
