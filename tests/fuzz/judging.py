"""Deciding whether two computations of one program differ by more than rounding."""

import re

import numpy as np
from fuzz.prelude import ramp
from fuzz.stacks import transformed

from ferrule import lax

# Of the largest element, by the narrowest float in the program.
_TOLERANCES = {"float16": 2e-2, "float32|complex64": 1e-4, "": 1e-10}
_TRIALS = 16


class Mismatch(AssertionError):
    pass


def judge(case, found, expect):
    """Raises a `Mismatch`; or says whether `found` was close, and not merely too sensitive to tell.

    A program with `floor`, or with cancellation, can turn a last digit into a large difference. To
    learn whether this one does, it is run with its last digits shaken.
    """
    found = [np.asarray(x) for x in found]
    wanted = [np.asarray(x) for x in expect(transformed(case))]
    types = [[(x.shape, x.dtype) for x in each] for each in (found, wanted)]
    if types[0] != types[1]:
        raise Mismatch(f"the results have the types {types[0]}, not {types[1]}")
    text = str(case) + "".join(str(dtype) for _, dtype in types[0])
    tolerance = next(value for name, value in _TOLERANCES.items() if re.search(name, text))
    errors = _distances(found, wanted)
    allowed = np.array([tolerance * _largest(x) if x.dtype.kind in "fc" else 0 for x in wanted])
    if np.all(errors <= allowed):
        return True
    for trial in range(_TRIALS):
        shaken = _distances(map(np.asarray, expect(transformed(case, _jitter(trial)))), wanted)
        allowed = np.maximum(allowed, 4 * shaken)
        if np.all(errors <= allowed):
            return False
    worst = int(np.argmax(errors > allowed))
    raise Mismatch(
        f"result {worst} is off by {errors[worst]:.3g}, and rounding explains {allowed[worst]:.3g}"
        f"\nfound {found[worst]!r}\nwanted {wanted[worst]!r}"
    )


def _largest(x):
    return float(np.abs(x[np.isfinite(x)]).max(initial=1))


def _distances(found, wanted):
    def distance(x, y):
        differ = (x != y) & ~((x != x) & (y != y))
        if x.dtype.kind not in "fc":
            return float(differ.any())
        gaps = np.abs(x[differ].astype(complex) - y[differ])
        return np.where(np.isnan(gaps), np.inf, gaps).max(initial=0)

    with np.errstate(all="ignore"):
        return np.array(list(map(distance, found, wanted)))


def _jitter(trial):
    rng = np.random.default_rng(trial)

    def jitter(x):
        if x.dtype.kind not in "fc":
            return x
        noise = rng.uniform(-4, 4, 11)[np.asarray(ramp(np.empty(x.shape)))] * np.finfo(x.dtype).eps
        return x + lax.stop_gradient(noise.astype(x.dtype) * (1 + abs(x)))

    return jitter
