"""Data whose dropped rows are NaN and infinite, and a way to run padded code without compiling."""

import numpy as np

import ferrule
from ferrule import numpy as xp
from ferrule.arguments import FlatFunction
from ferrule.ragged.results import ReturningLengths
from ferrule.transforms.stage import stage

ROWS = np.random.default_rng(0).uniform(0.1, 2, (6, 3))
WEIGHTS = np.array([0.5, -1.25, 2.0])
MASKS = [
    np.array(bits, bool)
    for bits in ([0, 1, 1, 0, 1, 0], [1] * 6, [1, 0, 1, 1, 0, 1], [0, 0, 0, 0, 1, 0], [0] * 6)
]


def spoilt(mask):
    return np.where(mask[:, None], ROWS, [np.nan, np.inf, -np.inf])


def expressions(table):
    return [each.strip() for line in table.split("\n") for each in line.split(";") if each.strip()]


def of_kept_rows(expression, module=xp):
    """A function in which `x` is the kept rows, `v` their first column and `n` their number."""

    def function(rows, mask, w):
        x = rows[mask]
        names = {"x": x, "v": x[:, 0], "n": x.shape[0], "w": w, "rows": rows, "mask": mask}
        return eval(expression, {"xp": module, "np": np, "ferrule": ferrule, **names})

    return function


def interpreted(function, *like):
    """The program that `jit` would compile for such arguments, run one operation at a time."""
    flat = ReturningLengths(FlatFunction(function, like, {}))
    program, _ = stage(flat, [xp.asarray(x).type for x in like], "a test")
    assert "len#" not in "".join(str(v.type) for e in program.equations for v in e.outputs)
    return lambda *args: flat.out_tree.unflatten(ferrule.eval_program(program, *args))


def difference_quotient(function, args, directions, step=1e-6):
    """The derivative of a scalar function along `directions`, by central differences."""

    def at(t):
        moved = (x if d is None else x + t * d for x, d in zip(args, directions, strict=True))
        return float(function(*moved))

    return (at(step) - at(-step)) / (2 * step)
