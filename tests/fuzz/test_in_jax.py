"""The random programs, read as JAX's: `accelerate` against `jax.jit`."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzz import prelude
from fuzz.generator import random_case
from jax.scipy import linalg, special

from ferrule.bridges import accelerate

pytestmark = pytest.mark.filterwarnings("ignore", "error:accelerate left")


def jax_scope():
    scope = {"ferrule": jax, "np": np, "xp": jnp, "linalg": linalg, "special": special}
    scope |= {name: getattr(jax, name) for name in ("lax", "nn", "random")}
    for name in ("adjoint", "average", "definite", "ramp", "unit", "unknown"):
        scope[name] = types.FunctionType(getattr(prelude, name).__code__, scope)
    return scope | {
        "soft": jnp.tanh,
        "halve": lambda x: x / 2,
        "on_host": lambda x: jax.pure_callback(
            lambda x: np.sin(np.asarray(x)), x, x, vmap_method="expand_dims"
        ),
    }


def is_compared(seed):
    """False for a program that only Ferrule takes."""
    case = random_case(seed, symbolic=False)
    function, arguments = case.function(scope=jax_scope()), case.draw()
    try:
        lowered = jax.jit(function).lower(*arguments)
    except Exception:
        return False
    text = lowered.as_text()
    tolerance = 2e-2 if "f16" in text else 1e-4 if "f32" in text else 1e-10
    wanted = lowered.compile({"xla_backend_optimization_level": 0})(*arguments)
    for ours, theirs in zip(accelerate(function)(*arguments), wanted, strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs), case
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if theirs.dtype.kind in "fc":
            allowed = tolerance * abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed, err_msg=str(case))
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=str(case))
    return True


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs_agree_with_jax(first):
    with jax.enable_x64(first != 0):
        assert sum(map(is_compared, range(first, first + 10))) >= 2
