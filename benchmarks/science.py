"""`lif`, `tridiagonal_solve` and `superbee_flux`, beside the same things written in JAX.

    python benchmarks/science.py

Where JAX has several ways, the ratio is to the fastest. Exits 1 if results differ.
"""

import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from compare import agree, leaves
from workloads import tridiagonal as thomas_by_scan

import ferrule
from ferrule.science import lif, superbee_flux

jax.config.update("jax_enable_x64", True)
ROUNDS = 5


def surrogate(v, threshold):
    return 1 / (1 + 10 * abs(v - threshold)) ** 2


def spiking():
    """The loss and gradient of 500 steps of 32 x 128 neurons, in float32."""

    @jax.custom_jvp
    def spike(v):
        return (v >= 1).astype(v.dtype)

    spike.defjvp(lambda v, dv: (spike(*v), surrogate(*v, 1) * dv[0]))

    def time_first(decay, current):
        def step(after_reset, current):
            v = decay * after_reset + current
            s = spike(v)
            return v - s, s

        spikes = jax.lax.scan(step, jnp.zeros_like(current[0]), current)[1]
        return ((spikes.mean(axis=0) - 0.1) ** 2).sum()

    def time_last(decay, current):
        return time_first(decay, jnp.moveaxis(current, -1, 0))

    def ours(decay, current):
        spikes, _ = lif(current, 0, decay, surrogate=surrogate)
        return ((spikes.mean(axis=-1) - 0.1) ** 2).sum()

    rng = np.random.default_rng(0)
    decay = rng.uniform(0.8, 0.95, 128).astype(np.float32)
    current = rng.uniform(0, 0.4, (32, 128, 500)).astype(np.float32)
    peers = {
        "scan": (jax.value_and_grad(time_last, (0, 1)), (decay, current)),
        "scan, time first": (
            jax.value_and_grad(time_first, (0, 1)),
            (decay, np.moveaxis(current, -1, 0).copy()),
        ),
    }
    return (ferrule.value_and_grad(ours, (0, 1)), (decay, current)), peers


def tridiagonal():
    """8,192 columns of 64 levels."""
    scan, (dl, d, du, b) = thomas_by_scan(jax, jnp, jax.lax)
    dl[:, 0] = du[:, -1] = 0
    arguments = dl, d, du, b[..., None]
    peers = {"own": (jax.lax.linalg.tridiagonal_solve, arguments), "scan": (scan, (dl, d, du, b))}
    return (ferrule.lax.linalg.tridiagonal_solve, arguments), peers


def superbee():
    """The masked fluxes of a 96 x 96 x 48 tracer along each of its axes."""

    def flux(q, u, mask, axis):
        q, u, mask = (jnp.moveaxis(x, axis, 0) for x in (q, u, mask))
        jump, u = (q[1:] - q[:-1]) * mask[:-1], u[1:-2]
        here = jump[1:-1]
        r = jnp.where(u > 0, jump[:-2], jump[2:]) / jnp.where(abs(here) < 1e-20, 1e-20, here)
        limit = jnp.maximum(0, jnp.maximum(jnp.minimum(1, 2 * r), jnp.minimum(2, r)))
        inner = u * (q[2:-1] + q[1:-2]) - abs(u) * (1 - limit + abs(u * 0.5) * limit) * here
        return jnp.moveaxis(jnp.pad(0.5 * inner, [(1, 2), (0, 0), (0, 0)]), 0, axis)

    def ours(q, u, mask):
        return [superbee_flux(q, u, 1.0, 0.5, axis, mask) for axis in range(3)]

    q, u, depth = np.random.default_rng(0).uniform(-1, 1, (3, 96, 96, 48))
    arguments = q, u, (depth > -0.8).astype(float)
    peer = lambda *arguments: [flux(*arguments, axis) for axis in range(3)]  # noqa: E731
    return (ours, arguments), {"slices": (peer, arguments)}


def compiled(system, function, arguments):
    function, arguments = system.jit(function), list(map(system.numpy.asarray, arguments))
    return lambda: system.block_until_ready(function(*arguments))


def median_seconds(run):
    times, deadline = [], time.perf_counter() + 0.2
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    print(f"jax {jax.__version__}")
    for case in (spiking, tridiagonal, superbee):
        ours, peers = case()
        runs = {"ferrule": compiled(ferrule, *ours)}
        runs |= {f"jax ({name})": compiled(jax, *peer) for name, peer in peers.items()}
        # The first peer takes the same arguments as Ferrule does.
        results = [leaves(run()) for run in runs.values()]
        if not agree(*results[:2]):
            sys.exit(f"{case.__name__}: the results differ")
        rounds = [list(map(median_seconds, runs.values())) for _ in range(ROUNDS)]
        best = np.min(rounds, axis=0)
        times = ", ".join(f"{name} {t * 1e3:.2f} ms" for name, t in zip(runs, best, strict=True))
        print(f"{case.__name__:12} {best[1:].min() / best[0]:5.1f}x | {times}", flush=True)


if __name__ == "__main__":
    main()
