"""`odeint` against JAX's, for a value and for a gradient, at the default tolerances."""

import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint as jax_odeint

import ferrule
import ferrule.numpy as fnp
from ferrule.scipy.integrate import odeint


def predators(xp, y, rates):
    return xp.stack([y[0] * (rates[0] - rates[1] * y[1]), y[1] * (rates[2] * y[0] - rates[3])])


def network(xp, y, weights):
    return xp.tanh(y @ weights) @ weights.T - y


def reaction_diffusion(xp, y, rates):
    return rates[0] * (xp.roll(y, 1) + xp.roll(y, -1) - 2 * y) + rates[1] * y * (1 - y)


RANDOM = np.random.default_rng(0)
CASES = {  # the parameters, the start and the times
    predators: (np.array([1.5, 1, 1, 3]), np.array([1, 0.5]), np.linspace(0, 20, 100)),
    network: (RANDOM.normal(size=(16, 32)) / 4, RANDOM.normal(size=(32, 16)), np.arange(10) / 4.5),
    reaction_diffusion: (np.ones(2), RANDOM.uniform(size=4000), np.linspace(0, 5, 10)),
}


def measure(system, xp, solve, field, gradient):
    """The result, and the best time in seconds."""

    def loss(parameters, start, times):
        return (solve(lambda y, t, p: field(xp, y, p), start, times, parameters) ** 2).sum()

    compiled = system.jit(system.grad(loss) if gradient else loss)

    def run():
        return np.asarray(compiled(*CASES[field]))

    return run(), min(timeit.repeat(run, number=1, repeat=15))


def main():
    jax.config.update("jax_enable_x64", True)
    print("| Problem | Result | Ferrule, ms | JAX, ms | Times as fast |\n|---|---|---|---|---|")
    for field in CASES:
        for gradient in (False, True):
            got, ours = measure(ferrule, fnp, odeint, field, gradient)
            expected, theirs = measure(jax, jnp, jax_odeint, field, gradient)
            np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())
            kind = "gradient" if gradient else "value"
            figures = f"{ours * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / ours:.1f}"
            print(f"| {field.__name__} | {kind} | {figures} |")


if __name__ == "__main__":
    main()
