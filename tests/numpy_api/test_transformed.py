"""Every expression of the table can be batched and differentiated, in both modes."""

import numpy as np
import pytest
from numpy_api.comparison import assert_same
from numpy_api.expressions import ARRAYS, GROUPS

import ferrule
from ferrule import numpy as xp

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMOOTH = {name: ARRAYS[name] for name in ("s", "v", "w", "m", "sq", "t", "z", "long", "holes")}
STEP = 1e-6
# These are at a jump, or at a kink, for these arrays; or they have no derivative.
NOT_SMOOTH = ("spacing", "nextafter", "view", "-1074", "xp.interp(long, long")


def rows_of(group):
    """Each expression that uses a `SMOOTH` array, as a function of those that it uses."""
    for text in GROUPS[group]:
        code = compile(text, "<row>", "eval")
        used = {name: x for name, x in SMOOTH.items() if name in code.co_names}

        def function(arrays, code=code):
            fixed = ferrule.tree.map(xp.asarray, ARRAYS)
            return ferrule.tree.leaves(eval(code, {"xp": xp, "np": np, **fixed, **arrays}))

        if used:
            yield text, function, ferrule.tree.map(xp.asarray, used)


def like(rng, x):
    values = rng.normal(size=x.shape) + (1j * rng.normal(size=x.shape) if x.dtype == complex else 0)
    return xp.asarray(values)


def paired(first, second):
    pairs = zip(ferrule.tree.leaves(first), ferrule.tree.leaves(second), strict=True)
    return sum(np.nansum(np.asarray(a) * np.asarray(b)).real for a, b in pairs)


@pytest.mark.parametrize("group", GROUPS)
def test_batched(group):
    for text, function, arrays in rows_of(group):
        other = ferrule.tree.map(lambda x: 0.9 * x, arrays)
        found = ferrule.vmap(function, -1)(
            ferrule.tree.map(lambda *pair: xp.stack(pair, -1), arrays, other)
        )
        expected = [np.stack(pair) for pair in zip(function(arrays), function(other), strict=True)]
        assert_same(found, expected, text)


@pytest.mark.parametrize("group", GROUPS)
def test_derivatives(group):
    rng = np.random.default_rng(1)
    for text, function, arrays in rows_of(group):
        if any(word in text for word in NOT_SMOOTH):
            continue
        kept = [x.dtype in (float, complex) and xp.isfinite(x) for x in function(arrays)]

        def finite(arrays, function=function, kept=kept):
            pairs = zip(kept, function(arrays), strict=True)
            return [xp.where(mask, x, 0) for mask, x in pairs if mask is not False]

        direction = {name: like(rng, x) for name, x in arrays.items()}
        ahead, behind = (
            finite({name: x + step * direction[name] for name, x in arrays.items()})
            for step in (STEP, -STEP)
        )
        results, tangents = ferrule.jvp(finite, (arrays,), (direction,))
        for tangent, a, b, x in zip(tangents, ahead, behind, results, strict=True):
            noise = 1e-5 + 1e-8 * np.max(np.abs(x), initial=0)
            np.testing.assert_allclose(tangent, (a - b) / (2 * STEP), 1e-4, noise, err_msg=text)
        weights = [like(rng, x) for x in results]
        (pulled,) = ferrule.vjp(finite, arrays)[1](weights)
        assert not any(np.isnan(x).any() for x in pulled.values()), text
        assert paired(pulled, direction) == pytest.approx(paired(weights, tangents), 1e-5), text
