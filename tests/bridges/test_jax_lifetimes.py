"""`to_jax` frees what is dropped, and nothing that JAX may still run."""

import gc
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule.bridges import jax_primitive, to_jax

USES = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": jax.grad,
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "loop": lambda f: jax.jit(lambda x: jax.lax.map(f, x[None])),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.slow
def test_the_constants_of_a_dropped_function_are_freed(name):
    def once(fill):
        weights = np.full(10**6, fill)
        USES[name](to_jax(lambda x: xp.sin(x * weights).sum()))(jnp.ones(())).block_until_ready()

    once(0.0)
    tracemalloc.start()
    try:
        for fill in range(3):
            once(float(fill))
        for _ in range(3):  # each round frees what the last one's weak caches held
            gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 8e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("in_python", [False, True])
def test_a_running_computation_keeps_what_it_calls(in_python, monkeypatch):
    calls = []

    class Watched(jax_primitive.CustomCall):
        def __init__(self, piece):
            super().__init__(piece)
            calls.append(weakref.ref(self))

    def start(a):
        weights = np.full(10**6, 0.5)
        inner = ferrule.primitive("()->()")(lambda x: x) if in_python else xp.asarray
        f = to_jax(lambda x: (inner(x) * weights).max())
        slow = jax.jit(lambda a: jax.lax.fori_loop(0, 200, lambda _, a: a @ a, a)[0, 0])
        compiled = jax.jit(f).lower(jnp.ones((), a.dtype)).compile()
        return compiled(slow(a))

    monkeypatch.setattr(jax_primitive, "CustomCall", Watched)
    result = start(jnp.eye(300))
    jax.clear_caches()
    gc.collect()
    assert calls[0]() is not None or result.is_ready()
    assert result == 0.5


def test_compiled_code_outlives_the_function_that_it_was_made_from():
    weights = np.arange(10.0**5)
    compiled = jax.jit(to_jax(lambda i: xp.asarray(weights)[i])).lower(0).compile()
    jax.clear_caches()
    gc.collect()
    assert compiled(7) == 7
    with pytest.raises(Exception, match="out of range"):
        compiled(10**5).block_until_ready()
