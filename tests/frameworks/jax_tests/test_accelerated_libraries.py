"""JAX's libraries, unchanged: under `ferrule accelerate`, and inside Ferrule's programs."""

import json
import subprocess
import sys

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule.bridges import accelerated, from_jax

MCMC = """
import json
import jax, numpy as np, numpyro, numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

numpyro.enable_x64()

def model(y):
    mean, scale = numpyro.sample("m", dist.Normal(0, 5)), numpyro.sample("s", dist.Gamma(2, 2))
    numpyro.sample("y", dist.Normal(mean, scale), obs=y)

mcmc = MCMC(NUTS(model), num_warmup=10, num_samples=10, progress_bar=False)
mcmc.run(jax.random.key(0), np.random.default_rng(0).normal(1, 2, 50))
print(json.dumps([x.tolist() for x in mcmc.get_samples().values()]))
"""
GRADIENT = """
import diffrax, jax
jax.config.update("jax_enable_x64", True)

@jax.grad
def derivative(rate):
    term, steps = diffrax.ODETerm(lambda t, y, k: -k * y), diffrax.PIDController(1e-10, 1e-10)
    solution = diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, 2, 0.1, 1.0, rate, stepsize_controller=steps
    )
    return solution.ys[0]

print(derivative(0.5))
"""


def run(folder, source, *command):
    (folder / "script.py").write_text(source)
    words = [sys.executable, *command, "script.py"]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def accelerate(folder, source):
    """What the script prints, and the names that were compiled. Only tiny ones may be left."""
    result, report = run(folder, source, "-m", "ferrule", "accelerate")
    compiled, *left = report.partition("Compiled by Ferrule:")[2].split("Left to XLA ")
    assert all(each.startswith("(too small to gain)") for each in left), report
    return result, compiled


def test_a_seeded_chain_of_numpyro_is_the_same_chain(tmp_path):
    chain, compiled = accelerate(tmp_path, MCMC)
    np.testing.assert_allclose(chain, run(tmp_path, MCMC)[0], rtol=1e-6)
    assert "loop" in compiled or "while" in compiled or "scan" in compiled


def test_a_gradient_of_diffrax(tmp_path):
    derivative, compiled = accelerate(tmp_path, GRADIENT)
    assert derivative == pytest.approx(-2 * np.exp(-1), rel=1e-7) and "diffeqsolve" in compiled


def decay(rate, max_steps=64):
    term = diffrax.ODETerm(lambda t, y, k: -k * y)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 2, 0.1, 1.0, rate, max_steps=max_steps).ys[
        0
    ]


def test_equinox_raises_its_own_errors():
    with (
        accelerated() as report,
        pytest.raises(equinox.EquinoxRuntimeError, match="maximum number"),
    ):
        decay(jnp.float32(0.5), max_steps=3)
    assert "diffeqsolve" in report.compiled


def test_diffrax_and_optax_fit_a_rate_inside_a_ferrule_program():
    optimizer, solve = optax.sgd(0.5, momentum=0.3), from_jax(decay)

    def step(carry, _):
        rate, state = carry
        gradient = ferrule.grad(lambda rate: (solve(rate) - np.exp(-1)) ** 2)(rate)
        update, state = from_jax(optimizer.update)(gradient, state)
        return (rate + update, state), None

    @ferrule.jit
    def fit(rate):
        return ferrule.lax.scan(step, (rate, from_jax(optimizer.init)(rate)), length=60)[0][0]

    assert float(fit(xp.asarray(0.2))) == pytest.approx(0.5, rel=1e-6)
    rates = np.array([0.5, 1.0])
    np.testing.assert_allclose(ferrule.vmap(solve)(rates), np.exp(-2 * rates), rtol=1e-6)
    with pytest.raises(RuntimeError, match="maximum number"):
        solve(0.5, max_steps=3)
    assert not jax.config.jax_enable_x64
