"""Values that are known before a program runs, and whether compiled code is sure to agree on them.

It may round `exp` or a sum otherwise than NumPy does, and an index or a mask that is made of such
a value would then differ from the one in the pattern. So those values are written into the program
where that can be done, and count as unknown everywhere else.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import ferrule.numpy as xp
from ferrule import Array, eval_program
from ferrule.extend import Equation, Program
from ferrule.scipy.sparse.propagation import shape_of, spread

_EXACT = frozenset(
    """
    broadcast_in_dim concatenate gather reshape rev slice transpose update_slice iota bitcast
    convert select seldom stop_gradient kept eq ne lt le gt ge is_finite argmax argmin argsort
    neg add add_any sub mul div sqrt floor ceil trunc round floor_div mod rem abs sign copysign
    max min reduce_max reduce_min
    """.split()  # noqa: SIM905
)


def is_exact(equation: Equation) -> bool:
    """Whether its results are the same to the last bit, however it is run."""
    name, params = equation.primitive.name, equation.params
    kinds = {atom.type.dtype.kind for atom in (*equation.inputs, *equation.outputs)}
    if "c" in kinds and name in ("mul", "div", "sqrt", "abs", "sign"):
        return False
    if name == "scatter" and params["combine"] == "set":
        return True
    is_square = name == "integer_pow" and kinds == {"f"} and list(params.values()) == [2]
    return name in _EXACT or is_square or not kinds & {"f", "c"}


def evaluated(equation: Equation, operands: Sequence[object]) -> list[np.ndarray] | None:
    """Its results by NumPy, if all `operands` are known and it has no other effect."""
    primitive, types = equation.primitive, [var.type for var in equation.outputs]
    if not primitive.builtin or equation.effects:
        return None
    if primitive.name == "check_bounds":  # which must not raise, as the program may never get here
        size = equation.params["size"]
        index = np.zeros((), np.int64) if size == 1 else operands[0]
        if not isinstance(index, np.ndarray):
            return None
        return [spread(np.asarray(index + size * (index < 0)), shape_of(equation))]
    if "impl" not in primitive.rules or any(x.dtype.kind not in "biufc" for x in types):
        return None
    if not all(isinstance(x, np.ndarray) for x in operands):
        return None
    results = primitive.rules["impl"](*operands, **equation.params)
    results = results if primitive.multiple_results else [results]
    return [np.asarray(x, type.dtype) for x, type in zip(results, types, strict=True)]


# A traced array, and its value if that is known.
Pair = tuple[Array, np.ndarray | None]


def fold_inexact(program: Program, operands: Sequence[Pair]) -> list[Pair]:
    """Trace `program` again, with constants for its known values that are not exact."""
    pairs: dict[object, Pair] = dict(zip(program.inputs, operands, strict=True))

    def read(atoms: Sequence[Any]) -> list[Pair]:
        return [pairs[x] if x in pairs else (x.array, np.asarray(x.array)) for x in atoms]

    for equation in program.equations:
        given, params = read(equation.inputs), equation.params
        name = equation.primitive.name if equation.primitive.builtin else None
        is_constant = all(value is not None for _, value in given)
        is_call = name == "call" and params["backend"] == "cpu"
        values = evaluated(equation, [value for _, value in given])
        if is_call or (is_constant and name in ("checkpoint", "custom_jvp")):
            results = fold_inexact(params["program"], given)
        elif values is not None and not is_exact(equation):
            results = [(xp.asarray(x), x) for x in values]
        else:
            inputs: list[Any] = [x for x in dict.fromkeys(equation.inputs) if x in pairs]
            alone = Program(inputs, [equation], equation.outputs)
            arrays = eval_program(alone, *(pairs[x][0] for x in inputs))
            results = [(x, values[n] if values else None) for n, x in enumerate(arrays)]
        pairs.update(zip(equation.outputs, results, strict=True))
    return read(program.outputs)
